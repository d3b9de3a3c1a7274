# Takes the place of a hand-written workflow that made a node group with eksctl and applied an ElasticJob.
# docs/migration.md goes through it.
#   muster run           needs the cluster and the role below to be yours
#   muster run --local   rehearses it on this machine, which needs PyTorch
clusters:
  ci: {provider: eks, name: gpu-ci, region: us-east-2, role: "arn:aws:iam::111122223333:role/ci", namespace: ci}

node-types:
  t4: {cluster: ci, machine: g4dn.xlarge, gpus: 1, spot: prefer}

suites:
  multi-node:
    on:
      push: {branches: [main]}
      pull_request: {label: multi-node}
    matrix:
      torch: [2.8, 2.9]
      node-type: [t4]
      job: [ci/elasticjob.yaml]
    defaults:
      replace:
        "{SHA}": ${{ muster.short-sha }}
        "{PYTORCH_VERSION}": ${{ matrix.torch }}
        "{NUM_GPUS}": ${{ muster.gpus }}
        "{TCP_ADDRESS}": etcd-service:2379
      with: [ci/etcd.yaml]
      checkout: true
      coverage: {after-marker: END_TOKEN}
      timeout: 15m
    codecov: {flags: [multi-node]}
