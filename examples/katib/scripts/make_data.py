"""Runs once per cluster, and every experiment gets what it writes."""

import json
from pathlib import Path

Path("data").mkdir(exist_ok=True)
Path("data/points.json").write_text(json.dumps([[x / 10, 3 * x / 10] for x in range(20)]))
