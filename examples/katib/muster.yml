# An end-to-end pipeline shaped like Katib's: build the images while a cluster is made for the run, install the
# system under test (a small hyperparameter tuner), run the experiments two at a time, and delete the cluster.
clusters:
  e2e:
    provider: eks
    region: us-west-2
    role: arn:aws:iam::111122223333:role/ci
    namespace: e2e
    ephemeral:
      subnets: [subnet-0a1b2c3d, subnet-4e5f6a7b]
      cluster-role: arn:aws:iam::111122223333:role/eks-cluster
      node-role: arn:aws:iam::111122223333:role/eks-node
      system-nodes: {machine: m5.xlarge, count: 2}
    prepare:
      - {name: install the tuner, manifests: deploy/*.yml, retries: 3}
      - {wait: deployment/tuner, timeout: 5m}
      - {name: make the data set, run: python3 scripts/make_data.py, outputs: data/}
    teardown:
      - {name: show the tuner's log, run: kubectl logs deployment/tuner || true}

node-types:
  system: {cluster: e2e}

images:
  registry: 111122223333.dkr.ecr.us-west-2.amazonaws.com/tuning
  build:
    tuner: {context: tuner, replaces: ghcr.io/example/tuner}
    trainer: {context: trainer, replaces: ghcr.io/example/trainer}

argo:
  repository: https://github.com/example/tuning.git
  image: 111122223333.dkr.ecr.us-west-2.amazonaws.com/ci-tools:1
  service-account: e2e

suites:
  e2e:
    on: {pull_request: {}}
    matrix:
      node-type: system
      job: experiments/*.yml
    max-parallel: 2
    defaults: {timeout: 10m, test-retries: 1}
