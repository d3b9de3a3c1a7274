"""Runs every benchmark but the soak, each in a process of its own. Needs root, after scripts/setup."""

import subprocess
import sys

NAMES = (
    *("startup", "action_install", "local", "launches", "meeting", "tracer", "shards", "big_log", "many_ranks"),
    *("cluster", "hosts", "peers", "node_time"),
)

sys.exit(max(subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode for name in NAMES))
