# mpi4py tests in four processes on two nodes. The local nodes use your environment: pip install mpi4py mpich pytest
suites:
  mpi:
    on: {pull_request: {}}
    defaults:
      nodes: 2
      processes: 2
      launcher: mpi
      pytest: tests
      test-timeout: 5m
      checks: {world: required}
      coverage: {source: [ring]}
