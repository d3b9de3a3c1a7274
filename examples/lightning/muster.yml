# Lightning tests on two nodes, in the two ways that Lightning can be started.
# The local nodes use your environment: pip install lightning pytest
suites:
  # torchrun starts every rank, and Lightning joins them.
  torchrun:
    on: {pull_request: {}}
    defaults:
      nodes: 2
      pytest: tests
      test-timeout: 5m
      coverage: {source: [line_fit]}

  # One pytest on each node, from which Lightning starts the other ranks by running the same command again.
  # That works for one test at a time, which is what `pytest-each` gives it.
  own-workers:
    on: {pull_request: {}}
    defaults:
      nodes: 2
      launcher: none
      env:
        NODE_RANK: $MUSTER_NODE_RANK
        MASTER_ADDR: $MUSTER_FIRST_HOST
        MASTER_PORT: $MUSTER_PORT
        DEVICES_PER_NODE: 2
      pytest-each: [tests/test_ddp.py::test_every_rank_learns_the_same_line]
      test-timeout: 5m
      coverage: {source: [line_fit]}
