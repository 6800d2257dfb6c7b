# Sourced by the other scripts. Moves to the checkout's root.
# shellcheck shell=bash

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

say() { printf '%s\n' "$*" >&2; }
have() { command -v "$1" >/dev/null 2>&1; }

find_python() {
    local candidate
    for candidate in ${PYTHON:-python3 python3.13 python3.12 python3.11 python}; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    say "rqlimit needs Python 3.11 or later. Put it on PATH, or name it: PYTHON=/path/to/python $0"
    return 1
}

# use_venv EXTRAS [DIRECTORY]: install the checkout with these extras (such as "dev" or "embedded") into a
# virtual environment, and put that first on PATH. It installs again only when pyproject.toml has changed.
use_venv() {
    local extras=$1 venv=${2:-${RQLIMIT_VENV:-.venv}} python stamp
    if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
        python=$(find_python) || return
        say "Making a virtual environment in $venv"
        "$python" -m venv "$venv" || return
    fi
    stamp="$venv/installed-$extras.toml"
    if ! cmp -s pyproject.toml "$stamp"; then
        say "Installing rqlimit[$extras]"
        "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --editable ".[$extras]" || return
        cp pyproject.toml "$stamp"
    fi
    VIRTUAL_ENV=$(cd "$venv" && pwd)
    export VIRTUAL_ENV PATH="$VIRTUAL_ENV/bin:$PATH"
}

apt_install() {
    [ "$(id -u)" = 0 ] && have apt-get && apt-get update -qq &&
        DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}

# After use_venv: put a real server on PATH, installing one if need be. Fails if there is no way to.
get_redis() {
    local prefix="$VIRTUAL_ENV/redis"
    PATH="$PATH:$prefix/bin"
    have redis-server || have valkey-server && return
    say "There is no redis-server on PATH. Trying to install it, with apt as root or with micromamba."
    apt_install redis-server && return
    have micromamba && micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge redis-server
}
