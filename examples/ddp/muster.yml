# Trains a DistributedDataParallel model under pytest, on two nodes of a Kubernetes cluster.
#   muster run           uses the current kube context
#   muster run --local   rehearses it on this machine, which needs PyTorch and pytest
clusters:
  ci: {provider: kubernetes, namespace: ci, kubeconfig-secret: CI_KUBECONFIG}

node-types:
  cpu: {cluster: ci}

suites:
  ddp:
    on:
      push: {branches: [main]}
      pull_request: {label: multi-node}
      schedule: nightly
    matrix:
      optimizer: [SGD, Adam]
      dtype: [float32, float64]
      node-type: [cpu]
      job: [tests/jobs/*.yml]
    max-parallel: 2
    codecov: {flags: [multi-node]}
