# shellcheck shell=bash
# Finds or installs the programs that the other scripts need. They source this file.

cache=${XDG_CACHE_HOME:-$HOME/.cache}/coldlog

fail() {
    echo "${0##*/}: $*" >&2
    exit 1
}

# find_program PROGRAM PACKAGE: prints the program's path, installing conda-forge's package if it is not on the PATH.
find_program() {
    local program=$1 package=$2 prefix=$cache/$2
    command -v "$program" && return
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
