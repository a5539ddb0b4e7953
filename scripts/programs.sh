# shellcheck shell=bash
# Finds or installs the programs that the other scripts need. They source this file.

cache=${XDG_CACHE_HOME:-$HOME/.cache}/coldlog

fail() {
    echo "${0##*/}: $*" >&2
    exit 1
}

# find_program PROGRAM PACKAGE: prints the program's path, installing conda-forge's package if it is not on the PATH.
find_program() {
    command -v "$1" || conda_program "$@"
}

# conda_program PROGRAM PACKAGE[=VERSION] [PACKAGE...]: prints the path of conda-forge's build, installing it if need be.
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

# debian_program PACKAGE PROGRAM...: prints the path of the first of them. Only root gets Debian's package installed.
debian_program() {
    local package=$1 program
    shift
    for program; do
        command -v "$program" && return
    done
    debian_install "$package" "$1"
    command -v "$1"
}

# debian_install PACKAGE PROGRAM
debian_install() {
    local package=$1
    if ((EUID != 0)) || ! command -v apt-get >/dev/null; then
        fail "$2 is missing: install the package $package"
    fi
    echo "${0##*/}: installing Debian's $package" >&2
    { apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$package"; } \
        >/dev/null || fail "cannot install Debian's $package"
}

# python_program PACKAGE: prints the path of the program of that name, from PyPI.
python_program() {
    local prefix=$cache/$1
    [[ -x $prefix/bin/$1 ]] || pip_install "$prefix" "$1"
    echo "$prefix/bin/$1"
}

# python_with PACKAGE==VERSION...: prints the path of a Python that can import those packages, from PyPI.
python_with() {
    local name=${*//==/-}
    local prefix=$cache/${name//[^[:alnum:].-]/_}
    if [[ ! -e $prefix/installed ]]; then
        pip_install "$prefix" "$@"
        touch "$prefix/installed"
    fi
    echo "$prefix/bin/python"
}

# pip_install PREFIX PACKAGE...
pip_install() {
    local prefix=$1
    shift
    echo "${0##*/}: installing $* into $prefix" >&2
    { python3 -m venv "$prefix" && "$prefix/bin/pip" install --quiet --disable-pip-version-check "$@"; } >&2 ||
        fail "cannot install $* with pip"
}

# build_module FOLDER: compiles a Maven module that is not among the parent's, if it has changed.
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

# Debian's package is only unpacked, since installing it would start a server. conda-forge's has no promtool.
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

# Prints the folder of PostgreSQL's server programs. The tests need version 18, with pgvector.
find_postgres() {
    local initdb cache=$cache
    # Root runs the server as another user, who cannot enter root's home.
    ((EUID != 0)) || cache=/var/cache/coldlog
    initdb=$(conda_program initdb postgresql=18 pgvector) || exit
    dirname "$initdb"
}

# Azurite needs Node 22 or later.
find_node() {
    if [[ $(node --version 2>/dev/null) =~ ^v([0-9]+) ]] && ((BASH_REMATCH[1] >= 22)); then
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
