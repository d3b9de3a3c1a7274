# The smallest multi-node test: two nodes on this machine, and no PyTorch.
#   muster run        runs it
#   muster generate   writes the workflow that runs it on GitHub
suites:
  hello:
    on: {push: {branches: [main]}, pull_request: {}}
    defaults:
      nodes: 2
      launcher: plain
      run: python3 hello.py
      timeout: 2m
