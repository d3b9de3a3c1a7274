# Tests against a Ray cluster of two nodes. The local nodes use your environment: pip install ray pytest
#   RAY_AUTH_TOKEN=$(openssl rand -hex 32) muster run
suites:
  ray:
    on: {pull_request: {}}
    defaults:
      nodes: 2
      serve: |
        folder=$(mktemp -d /tmp/ray.XXXXXX)
        trap 'cp -r "$folder/session_latest/logs" "$MUSTER_OUTPUT/ray" || true; rm -rf "$folder"' EXIT
        role="--address=$RAY_ADDRESS"
        [ "$MUSTER_NODE_RANK" != 0 ] || role="--head --port=$MUSTER_PORT --include-dashboard=false --disable-usage-stats"
        ray start $role --block --node-ip-address="$MUSTER_ADDRESS" --num-cpus="$MUSTER_PROCESSES" \
          --temp-dir="$folder" --labels="node=$MUSTER_NODE_RANK"
      ready: python -c "import ray; ray.init(); assert len(ray.nodes()) == $MUSTER_NODES"
      pytest: tests
      env: {RAY_ADDRESS: "$MUSTER_FIRST_HOST:$MUSTER_PORT", RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S: 0}
      secrets: [RAY_AUTH_TOKEN]
      coverage: {source: [words]}
