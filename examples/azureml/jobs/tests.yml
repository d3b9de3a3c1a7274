# One of muster's own job files: pytest on both ranks, in step.
image: python:3.12
nodes: 2
launcher: plain
setup: python -c "import pytest" || pip install pytest
pytest: tests
