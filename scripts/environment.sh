# shellcheck shell=bash
# Sourced by the other scripts: goes to the repository's root, and makes and enters .venv.
cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

if [[ ! -x .venv/bin/uv ]]; then
  "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 10) and "muster needs Python 3.10 or later: set PYTHON")'
  "${PYTHON:-python3}" -m venv .venv
  .venv/bin/python -m pip install --quiet --disable-pip-version-check --requirement locks/uv.txt
fi
export VIRTUAL_ENV=$PWD/.venv PATH=$PWD/.venv/bin:$PATH
