"""trainer.py ALGORITHM [DATA]: fits y = w * x with each learning rate that the tuner suggests."""

import json
import sys
from pathlib import Path
from urllib.request import urlopen

algorithm, *files = sys.argv[1:]
points = json.loads(Path(files[0]).read_text()) if files else [[1, 2], [2, 4]]


def loss_after_training(rate):
    weight = 0.0
    for x, y in points * 200:
        weight -= rate * (weight * x - y) * x
    return sum((weight * x - y) ** 2 for x, y in points)


with urlopen(f"http://tuner:8080/{algorithm}", timeout=30) as reply:
    loss, rate = min((loss_after_training(rate), rate) for rate in json.load(reply))
print(f"{algorithm}: loss {loss:.4f} on {len(points)} points, with rate {rate:.3f}")
sys.exit(0 if loss < 0.01 else "no suggestion reached the goal")
