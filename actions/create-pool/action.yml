name: muster create-pool
description: Check what can be checked for free, then request one lane's nodes.

inputs:
  suite:
    description: The suite in muster.yml. It may be left out where there is only one.
  only:
    description: Only the cells with these values, as an AXIS=VALUE on each line.
  cells:
    description: Only these cells, as ids between spaces.
  lane:
    description: Only this lane, as the plan action's matrix names it.
  inputs:
    description: The suite's inputs, as a NAME=VALUE on each line or as a JSON object.
  local:
    description: Rehearse on the runner, whatever the node type.
    default: "false"
  images:
    description: The folder with the digests that the build-image action wrote.
  keep:
    description: Hold a failed job's nodes for this long, as in 30m.
  wait:
    description: Wait until the nodes are ready. Without it the job is submitted while they boot.
    default: "true"
  out:
    description: The results folder. By default muster-results, in the repository's root.
  state:
    description: The private folder that one lane's steps share. By default in the runner's temporary folder.
  working-directory:
    description: The folder in which muster looks for muster.yml.
    default: "."

outputs:
  results:
    description: The path of the results folder.
    value: ${{ steps.muster.outputs.results }}

runs:
  using: composite
  steps:
    - name: Request the nodes
      id: muster
      shell: bash
      run: exec python3 -I "$GITHUB_ACTION_PATH/../../generator/muster/action/install.py" create-pool
      env:
        MUSTER_INPUT_SUITE: ${{ inputs.suite }}
        MUSTER_INPUT_ONLY: ${{ inputs.only }}
        MUSTER_INPUT_CELLS: ${{ inputs.cells }}
        MUSTER_INPUT_LANE: ${{ inputs.lane }}
        MUSTER_INPUT_INPUTS: ${{ inputs.inputs }}
        MUSTER_INPUT_LOCAL: ${{ inputs.local }}
        MUSTER_INPUT_IMAGES: ${{ inputs.images }}
        MUSTER_INPUT_KEEP: ${{ inputs.keep }}
        MUSTER_INPUT_WAIT: ${{ inputs.wait }}
        MUSTER_INPUT_OUT: ${{ inputs.out }}
        MUSTER_INPUT_STATE: ${{ inputs.state }}
        MUSTER_INPUT_WORKING_DIRECTORY: ${{ inputs.working-directory }}
