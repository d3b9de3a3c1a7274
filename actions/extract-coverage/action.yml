name: muster extract-coverage
description: Merge the coverage of every rank, map it to the checkout, and write coverage.xml.

inputs:
  out:
    description: The results folder. By default muster-results, in the repository's root.
  partial:
    description: These cells are only a part of the run, so `fail-under` is left to the report action.
    default: "false"
  working-directory:
    description: The folder in which muster looks for muster.yml.
    default: "."

outputs:
  coverage-xml:
    description: The path of the merged coverage.xml. Empty when nothing was measured.
    value: ${{ steps.muster.outputs.coverage-xml }}
  coverage-percent:
    description: The merged coverage, in percent. Empty when nothing was measured.
    value: ${{ steps.muster.outputs.coverage-percent }}

runs:
  using: composite
  steps:
    - name: Merge coverage
      id: muster
      shell: bash
      run: exec python3 -I "$GITHUB_ACTION_PATH/../../generator/muster/action/install.py" extract-coverage
      env:
        MUSTER_INPUT_OUT: ${{ inputs.out }}
        MUSTER_INPUT_PARTIAL: ${{ inputs.partial }}
        MUSTER_INPUT_WORKING_DIRECTORY: ${{ inputs.working-directory }}
