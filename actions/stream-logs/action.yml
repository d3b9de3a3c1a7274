name: muster stream-logs
description: Follow every rank to its end, fetch the nodes' files, retry, and run the lane's other cells. Follows launch-job.

inputs:
  state:
    description: The private folder that one lane's steps share. By default in the runner's temporary folder.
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

runs:
  using: composite
  steps:
    - name: Follow the job
      id: muster
      shell: bash
      run: exec python3 -I "$GITHUB_ACTION_PATH/../../generator/muster/action/install.py" stream-logs
      env:
        MUSTER_INPUT_STATE: ${{ inputs.state }}
        MUSTER_INPUT_WORKING_DIRECTORY: ${{ inputs.working-directory }}
