name: muster delete-pool
description: Remove this run's jobs and pools, found by their tags. Needs nothing from earlier steps; call it under always().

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
  wait:
    description: Wait until all is really gone. GitHub ends a cancelled job after five minutes, so wait in a job of its own.
    default: "true"
  force:
    description: Also remove what `keep` is holding.
    default: "false"
  out:
    description: The results folder. By default muster-results, in the repository's root.
  state:
    description: The private folder that one lane's steps share. By default in the runner's temporary folder.
  working-directory:
    description: The folder in which muster looks for muster.yml.
    default: "."

runs:
  using: composite
  steps:
    - name: Dismiss the nodes
      # Without a condition of its own, a cancel would stop this step even under the caller's always().
      if: always()
      shell: bash
      run: exec python3 -I "$GITHUB_ACTION_PATH/../../generator/muster/action/install.py" delete-pool
      env:
        MUSTER_INPUT_SUITE: ${{ inputs.suite }}
        MUSTER_INPUT_ONLY: ${{ inputs.only }}
        MUSTER_INPUT_CELLS: ${{ inputs.cells }}
        MUSTER_INPUT_LANE: ${{ inputs.lane }}
        MUSTER_INPUT_INPUTS: ${{ inputs.inputs }}
        MUSTER_INPUT_LOCAL: ${{ inputs.local }}
        MUSTER_INPUT_WAIT: ${{ inputs.wait }}
        MUSTER_INPUT_FORCE: ${{ inputs.force }}
        MUSTER_INPUT_OUT: ${{ inputs.out }}
        MUSTER_INPUT_STATE: ${{ inputs.state }}
        MUSTER_INPUT_WORKING_DIRECTORY: ${{ inputs.working-directory }}
