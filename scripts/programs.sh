# shellcheck shell=bash
# Functions that find the programs that the other scripts need, and install missing ones into a cache directory.
# The other scripts source this file. System packages are installed only by check-prerequisites.

cache=${XDG_CACHE_HOME:-$HOME/.cache}/coldlog

fail() {
    echo "${0##*/}: $*" >&2
    exit 1
}

# find_program PROGRAM PACKAGE: prints the program's path, installing conda-forge's package if it is not on the PATH.
find_program() {
    command -v "$1" || conda_program "$@"
}

# conda_program PROGRAM PACKAGE[=VERSION] [PACKAGE...]: prints the path of conda-forge's build, installing it once.
conda_program() {
    local program=$1 package=$2 prefix=$cache/${2/=/-}
    if [[ ! -x $prefix/bin/$program ]]; then
        command -v micromamba >/dev/null ||
            fail "$program is missing: put it on the PATH, or install micromamba to get conda-forge's $package"
        echo "${0##*/}: installing $package into $prefix" >&2
        micromamba create --yes --quiet --root-prefix "$cache/mamba" --prefix "$prefix" \
            --override-channels --channel conda-forge "${@:2}" >&2 ||
            fail "cannot install conda-forge's $package: put $program on the PATH"
    fi
    echo "$prefix/bin/$program"
}

# system_program PROGRAM...: prints the path of the first of these programs that is on the PATH.
system_program() {
    local program
    for program; do
        command -v "$program" && return
    done
    fail "$1 is missing: run scripts/check-prerequisites"
}

find_chromium() {
    system_program chromium google-chrome chromium-browser
}

# python_program PACKAGE: prints the path of the program in the PyPI package of the same name, installing it once.
python_program() {
    local prefix=$cache/$1
    [[ -x $prefix/bin/$1 ]] || pip_install "$prefix" "$1"
    echo "$prefix/bin/$1"
}

# python_with PACKAGE==VERSION...: prints the path of a Python that has these PyPI packages, installing them once.
python_with() {
    local name=${*//==/-}
    local prefix=$cache/${name//[^[:alnum:].-]/_}
    if [[ ! -e $prefix/installed ]]; then
        pip_install "$prefix" "$@"
        touch "$prefix/installed"
    fi
    echo "$prefix/bin/python"
}

# pip_install PREFIX PACKAGE...: installs the packages into a virtual environment at PREFIX.
pip_install() {
    local prefix=$1
    shift
    echo "${0##*/}: installing $* into $prefix" >&2
    { python3 -m venv "$prefix" && "$prefix/bin/pip" install --quiet --disable-pip-version-check "$@"; } >&2 ||
        fail "cannot install $* with pip"
}

# build_module DIRECTORY: compiles a Maven module that the root pom.xml does not list, if its sources have changed.
build_module() {
    local built=$1/target/built
    if [[ ! -e $built || -n $(find "${BASH_SOURCE[0]%/*}/../pom.xml" "$1/pom.xml" "$1/src" -newer "$built") ]]; then
        mvn --batch-mode --quiet --file "$1/pom.xml" compile </dev/null >&2
        touch "$built"
    fi
}

# npm_program PACKAGE@VERSION PROGRAM NODE: prints the path of the program's script.
npm_program() {
    local prefix=$cache/${1/@/-}
    local script=$prefix/node_modules/.bin/$2
    if [[ ! -e $script ]]; then
        echo "${0##*/}: installing $1 into $prefix" >&2
        PATH=${3%/*}:$PATH npm install --prefix "$prefix" --ignore-scripts --no-audit --no-fund --no-update-notifier \
            --loglevel error "$1" >&2 || fail "cannot install $1 with npm"
    fi
    echo "$script"
}

# Prints the path of promtool. Debian's package is only unpacked, because installing it would start a Prometheus
# server. conda-forge's package does not include promtool.
find_promtool() {
    local prefix=$cache/promtool
    command -v promtool && return
    if [[ ! -x $prefix/usr/bin/promtool ]]; then
        echo "${0##*/}: unpacking Debian's promtool into $prefix" >&2
        mkdir -p "$prefix"
        ((EUID != 0)) || apt-get update -qq
        (cd "$prefix" && { apt-get download -qq promtool || apt-get download -qq prometheus; } 2>/dev/null &&
            dpkg-deb --extract ./*.deb .) >&2 || fail "promtool is missing: put it on the PATH"
    fi
    echo "$prefix/usr/bin/promtool"
}

# Prints the directory of PostgreSQL's server programs. The tests need version 18, with pgvector.
find_postgres() {
    local initdb cache=$cache
    # Root runs the server as another user, who cannot enter root's home.
    ((EUID != 0)) || cache=/var/cache/coldlog
    initdb=$(conda_program initdb postgresql=18 pgvector) || exit
    dirname "$initdb"
}

# Prints the path of a Node.js that comes with npm. Azurite needs version 22 or later.
find_node() {
    if [[ $(node --version 2>/dev/null) =~ ^v([0-9]+) ]] && ((BASH_REMATCH[1] >= 22)) && command -v npm >/dev/null; then
        command -v node
    else
        conda_program node nodejs=22
    fi
}

find_fake_gcs_server() {
    local version=1.56.1 go
    local prefix=$cache/fake-gcs-server-$version
    if [[ ! -x $prefix/fake-gcs-server ]]; then
        go=$(find_program go go) || exit
        echo "${0##*/}: building fake-gcs-server into $prefix, which takes a few minutes" >&2
        CGO_ENABLED=0 GOBIN=$prefix "$go" install "github.com/fsouza/fake-gcs-server@v$version" >&2 ||
            fail "cannot build fake-gcs-server"
    fi
    echo "$prefix/fake-gcs-server"
}
