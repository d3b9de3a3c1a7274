# Tests against a Dask cluster of two nodes. The local nodes use your environment: pip install "dask[distributed]" pytest
suites:
  dask:
    on: {pull_request: {}}
    defaults:
      nodes: 2
      serve: |
        export DASK_TEMPORARY_DIRECTORY=$PWD
        if [ "$MUSTER_NODE_RANK" = 0 ]; then
          python -m dask scheduler --host "$MUSTER_ADDRESS" --port "$MUSTER_PORT" --dashboard-address "$MUSTER_ADDRESS:0" &
        fi
        python -m dask worker --host "$MUSTER_ADDRESS" --name "node-$MUSTER_NODE_RANK" --no-nanny &
        wait -n; exit 1
      ready: python -c "from distributed import Client; Client().wait_for_workers($MUSTER_NODES)"
      pytest: tests
      env: {DASK_SCHEDULER_ADDRESS: "tcp://$MUSTER_FIRST_HOST:$MUSTER_PORT"}
      coverage: {source: [words]}
