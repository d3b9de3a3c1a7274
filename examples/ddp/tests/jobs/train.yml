image: pytorch/pytorch:2.9.0-cuda12.8-cudnn9-runtime
nodes: 2
setup: python -c "import pytest" || pip install pytest
pytest: tests/test_training.py -s
env:
  OPTIMIZER: ${{ matrix.optimizer }}
  DTYPE: ${{ matrix.dtype }}
timeout: 10m
coverage: {source: [trainer]}
