#!/usr/bin/env bash
# Prepares an environment, then runs `python -m dbvae_lib` with the same options. See ./run_all.sh --help.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
venv="$root/.venv"
export PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}"

fail() { printf '%s\n' "$@" >&2; exit 1; }

# Prints the base prefix of the interpreter $1, and fails if its version is below 3.15.
get_base_prefix() {
    "$1" -c 'import os, sys; print(os.path.realpath(sys.base_prefix)); sys.exit(sys.version_info < (3, 15))' 2>/dev/null
}

find_python() {
    for python in "${PYTHON:-python3.15}" "${PYTHON:-python3}" "${PYTHON:-python}"; do
        get_base_prefix "$python" >/dev/null && return
    done
    fail "dbvae needs Python 3.15, and ${PYTHON:+PYTHON=}${PYTHON:-the Python on the PATH} is older or missing." \
        "Get it from https://www.python.org/downloads/ or with 'uv python install 3.15', and set PYTHON to its path." \
        "Or let conda fetch it: conda env create -f environment.yml && conda activate dbvae"
}

is_venv_valid() {
    local venv_prefix entry
    [[ ! -e "$venv/installing" ]] && venv_prefix=$(get_base_prefix "$venv/bin/python") || return 1
    [[ -z "${PYTHON:-}" || "$venv_prefix" == "$(get_base_prefix "$PYTHON")" ]] || return 1
    compgen -G "$venv/lib/*/site-packages/pip" >/dev/null || return 1
    [[ -e "$venv/packages" ]] || return 0
    while read -r entry; do
        [[ -e "$venv/$entry" ]] || return 1
    done < "$venv/packages"
}

install_packages() {
    echo "Installing into .venv. The first download is about 3.4 GB on Linux, most of it PyTorch's CUDA libraries," \
        "and under 0.5 GB elsewhere. docs/running.md says how to take PyTorch's small CPU build instead."
    (cd "$root" && "$venv/bin/python" -m pip install --only-binary :all: \
        --constraint constraints.txt --build-constraint constraints.txt --editable ".[check]") ||
        fail "The installation failed; see pip's error above. The next run retries it."
    (cd "$venv" && printf '%s\n' lib/*/site-packages/*/__init__.py) > "$venv/packages"
    echo "$expected" > "$venv/installed"
    rm -f "$venv/installing"
}

# environment.yml sets this variable, whatever its environment is called.
if [[ -n "${DBVAE_CONDA:-}" && -z "${PYTHON:-}" && -x "${CONDA_PREFIX:-}/bin/python" ]]; then
    python="$CONDA_PREFIX/bin/python"
    get_base_prefix "$python" >/dev/null ||
        fail "This conda environment is older than Python 3.15. Remove it, and recreate it from environment.yml."
else
    if ! is_venv_valid; then
        find_python
        # Use the base interpreter, since PYTHON may be inside the .venv that is about to be cleared.
        python=$("$python" -c 'import sys; print(sys._base_executable)')
        [[ ! -e "$venv" ]] || echo "Recreating .venv, which is corrupt, partly installed or for another Python."
        "$python" -m venv --clear "$venv"
        touch "$venv/installing"
    fi
    expected="$(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum) $root"
    [[ "$(cat "$venv/installed" 2>/dev/null)" == "$expected" ]] || install_packages
    python="$venv/bin/python"
fi

case " $* " in
    *" --check "* | *" --renew "*) exec "$python" "$root/scripts/upkeep.py" "$@" ;;
    *) exec "$python" -m dbvae_lib "$@" ;;
esac
