name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions: {}

concurrency:
  group: ci-${{ github.event.pull_request.number || github.run_id }}
  cancel-in-progress: true

jobs:
  checks:
    name: checks
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    permissions:
      contents: read
    steps:
      - name: Check out
        uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      # The tests start a Kubernetes cluster in namespaces of their own, which takes root.
      - name: Lint and test
        run: |
          sudo git config --system --add safe.directory "$GITHUB_WORKSPACE"
          sudo --set-home .ci/run

  own-action:
    name: own action (${{ matrix.runner }})
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 15
    permissions:
      contents: read
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, macos-15]
    steps:
      - name: Check out
        uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - name: Run examples/hello on two nodes
        id: muster
        uses: ./ # zizmor: ignore[self-repository]
        with:
          working-directory: examples/hello
        env:
          # A project's own settings for uv must not reach the action's install.
          UV_PYTHON: no-such-python
      - name: Check the action's outputs
        run: test "$VERDICT" = passed && test -s "$COVERAGE"
        env:
          VERDICT: ${{ steps.muster.outputs.verdict }}
          COVERAGE: ${{ steps.muster.outputs.coverage-xml }}
