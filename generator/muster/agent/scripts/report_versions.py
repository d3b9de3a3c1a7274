"""Writes to a file the version of this Python, and of each named package that it has."""

import contextlib
import json
import sys

versions = {"python": ".".join(map(str, sys.version_info[:3]))}
for name in sys.argv[2:]:
    from importlib import metadata

    with contextlib.suppress(metadata.PackageNotFoundError, ValueError):
        versions[name] = metadata.version(name)
with open(sys.argv[1], "w") as file:
    json.dump(versions, file)
