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

# conda_program PROGRAM PACKAGE[=VERSION]: prints the path of conda-forge's build, installing it if need be.
conda_program() {
    local program=$1 package=$2 prefix=$cache/${2/=/-}
    if [[ ! -x $prefix/bin/$program ]]; then
        command -v micromamba >/dev/null ||
            fail "$program is missing: put it on the PATH, or install micromamba to get conda-forge's $package"
        echo "${0##*/}: installing $package into $prefix" >&2
        micromamba create --yes --quiet --root-prefix "$cache/mamba" --prefix "$prefix" \
            --override-channels --channel conda-forge "$package" >&2 ||
            fail "cannot install conda-forge's $package: put $program on the PATH"
    fi
    echo "$prefix/bin/$program"
}

# Azurite needs Node 22 or later.
find_node() {
    if [[ $(node --version 2>/dev/null) =~ ^v([0-9]+) ]] && ((BASH_REMATCH[1] >= 22)); then
        command -v node
    else
        conda_program node nodejs=22
    fi
}

# find_azurite NODE: prints the path of the blob server's script.
find_azurite() {
    local version=3.37.0
    local prefix=$cache/azurite-$version
    local script=$prefix/node_modules/.bin/azurite-blob
    if [[ ! -e $script ]]; then
        echo "${0##*/}: installing Azurite into $prefix" >&2
        PATH=${1%/*}:$PATH npm install --prefix "$prefix" --ignore-scripts --no-audit --no-fund --no-update-notifier \
            --loglevel error "azurite@$version" >&2 || fail "cannot install Azurite with npm"
    fi
    echo "$script"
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
