"""Fits one number to data that is spread over the ranks."""

import argparse
import json
from pathlib import Path

from trainer import RANK, fit

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int)
weight = fit(target=10.0 * RANK, steps=parser.parse_args().steps)
print(f"rank {RANK} ends with weight {weight:.2f}")
if RANK == 0:
    Path("outputs/model.json").write_text(json.dumps({"weight": round(weight, 2)}))
