# JAX tests in two processes on two nodes. The local nodes use your environment: pip install jax pytest
suites:
  jax:
    on: {pull_request: {}}
    defaults:
      nodes: 2
      launcher: plain # RANK, WORLD_SIZE and the rest, without PyTorch
      pytest: tests
      env: {JAX_PLATFORMS: cpu}
      test-timeout: 5m
      coverage: {source: [sharding]}
