name: muster multi-node tests
description: Call up nodes, run tests across them, bring back every rank's logs and coverage, and leave nothing running.
branding:
  icon: server
  color: green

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
  keep:
    description: Hold a failed job's nodes for this long, as in 30m.
  out:
    description: The results folder. By default muster-results, in the repository's root.
  working-directory:
    description: The folder in which muster looks for muster.yml.
    default: "."

outputs:
  verdict:
    description: passed, failed, timed-out, infrastructure or cancelled. Empty after bad input.
    value: ${{ steps.muster.outputs.verdict }}
  results:
    description: The path of the results folder.
    value: ${{ steps.muster.outputs.results }}
  coverage-xml:
    description: The path of the merged coverage.xml. Empty when nothing was measured.
    value: ${{ steps.muster.outputs.coverage-xml }}
  coverage-percent:
    description: The merged coverage, in percent. Empty when nothing was measured.
    value: ${{ steps.muster.outputs.coverage-percent }}

runs:
  using: composite
  steps:
    - name: Run the suite
      id: muster
      shell: bash
      run: exec python3 -I "$GITHUB_ACTION_PATH/generator/muster/action/install.py" run
      env:
        MUSTER_INPUT_SUITE: ${{ inputs.suite }}
        MUSTER_INPUT_ONLY: ${{ inputs.only }}
        MUSTER_INPUT_CELLS: ${{ inputs.cells }}
        MUSTER_INPUT_LANE: ${{ inputs.lane }}
        MUSTER_INPUT_INPUTS: ${{ inputs.inputs }}
        MUSTER_INPUT_LOCAL: ${{ inputs.local }}
        MUSTER_INPUT_KEEP: ${{ inputs.keep }}
        MUSTER_INPUT_OUT: ${{ inputs.out }}
        MUSTER_INPUT_WORKING_DIRECTORY: ${{ inputs.working-directory }}

    - name: Dismiss what is left
      # Without a condition of its own, a cancel would stop this step even under the caller's always().
      if: always()
      shell: bash
      run: exec python3 -I "$GITHUB_ACTION_PATH/generator/muster/action/install.py" delete-pool
      env:
        MUSTER_INPUT_SUITE: ${{ inputs.suite }}
        MUSTER_INPUT_ONLY: ${{ inputs.only }}
        MUSTER_INPUT_CELLS: ${{ inputs.cells }}
        MUSTER_INPUT_LANE: ${{ inputs.lane }}
        MUSTER_INPUT_INPUTS: ${{ inputs.inputs }}
        MUSTER_INPUT_LOCAL: ${{ inputs.local }}
        MUSTER_INPUT_OUT: ${{ inputs.out }}
        MUSTER_INPUT_WORKING_DIRECTORY: ${{ inputs.working-directory }}
        MUSTER_INPUT_WAIT: "true"
