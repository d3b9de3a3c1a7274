name: muster sweep
description: Remove this repository's pools, jobs and clusters that have expired or whose run has ended.

inputs:
  clusters:
    description: Only these clusters of muster.yml, one on each line.
  dry-run:
    description: Only list what would be removed.
    default: "false"
  token:
    description: "A token with `actions: read`, to ask GitHub which runs have ended."
    default: ${{ github.token }}
  working-directory:
    description: The folder in which muster looks for muster.yml.
    default: "."

runs:
  using: composite
  steps:
    - name: Sweep
      shell: bash
      run: exec python3 -I "$GITHUB_ACTION_PATH/../../generator/muster/action/install.py" sweep
      env:
        MUSTER_INPUT_CLUSTERS: ${{ inputs.clusters }}
        MUSTER_INPUT_DRY_RUN: ${{ inputs.dry-run }}
        MUSTER_INPUT_TOKEN: ${{ inputs.token }}
        MUSTER_INPUT_WORKING_DIRECTORY: ${{ inputs.working-directory }}
