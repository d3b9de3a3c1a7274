image: ${{ muster.images.trainer }}
nodes: 2
launcher: plain
run: python3 /app/trainer.py grid data/points.json
coverage: false
