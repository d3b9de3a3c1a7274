name: muster report
description: Merge the cells' results into one summary, JUnit file and coverage report, and fail unless every planned cell passed.

inputs:
  from:
    description: The folder into which the lanes' results were downloaded. By default the results folder.
  cells:
    description: The plan action's `cells`. Each needs a passing result.
  plan:
    description: What else the plan said, as a NAME=VALUE on each line. With `count=`, the step fails unless `cells` has that many. Generated workflows also pass `suite`, `repeats`, `has-inputs` and `beyond-cleanup`.
  jobs:
    description: The results of the jobs that must have succeeded, as a NAME=RESULT on each line.
  partial:
    description: The plan action's `partial`. `fail-under` is not applied to a part of a suite.
    default: "false"
  out:
    description: The results folder. By default muster-results, in the repository's root.
  working-directory:
    description: The folder in which muster looks for muster.yml.
    default: "."

outputs:
  verdict:
    description: passed, failed, timed-out, infrastructure or cancelled. Empty after bad input.
    value: ${{ steps.muster.outputs.verdict }}
  coverage-xml:
    description: The path of the merged coverage.xml. Empty when nothing was measured.
    value: ${{ steps.muster.outputs.coverage-xml }}
  coverage-percent:
    description: The merged coverage, in percent. Empty when nothing was measured.
    value: ${{ steps.muster.outputs.coverage-percent }}

runs:
  using: composite
  steps:
    - name: Report
      id: muster
      # Without a condition of its own, a cancel would stop this step even under the caller's always().
      if: always()
      shell: bash
      run: exec python3 -I "$GITHUB_ACTION_PATH/../../generator/muster/action/install.py" report
      env:
        MUSTER_INPUT_FROM: ${{ inputs.from }}
        MUSTER_INPUT_CELLS: ${{ inputs.cells }}
        MUSTER_INPUT_PLAN: ${{ inputs.plan }}
        MUSTER_INPUT_JOBS: ${{ inputs.jobs }}
        MUSTER_INPUT_PARTIAL: ${{ inputs.partial }}
        MUSTER_INPUT_OUT: ${{ inputs.out }}
        MUSTER_INPUT_WORKING_DIRECTORY: ${{ inputs.working-directory }}
