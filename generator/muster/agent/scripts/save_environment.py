"""Writes this process's environment to a file, so that what `setup` exported reaches the ranks."""

import json
import os
import sys

with open(sys.argv[1], "w") as file:
    json.dump(dict(os.environ), file)
