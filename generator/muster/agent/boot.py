"""Holds the shell text by which a machine or a container that has only `sh` finds a Python for the agent."""

NO_PYTHON = "muster: there is no Python 3.9 or later on the PATH"

# Sets $python. Kubernetes rewrites "$(" and "$$" in a container's command, so neither is used.
FIND_PYTHON = f"""\
for python in python3 python python3.14 python3.13 python3.12 python3.11 python3.10 python3.9 ''; do
  "$python" -I -S -c 'import sys; sys.exit(sys.hexversion < 0x3090000)' 2>/dev/null && break
done
[ -n "$python" ] || {{ echo '{NO_PYTHON}' >&2; exit 127; }}
"""
