name: muster launch-job
description: Pack the checkout and submit the lane's first job. Follows create-pool.

inputs:
  state:
    description: The private folder that one lane's steps share. By default in the runner's temporary folder.
  working-directory:
    description: The folder in which muster looks for muster.yml.
    default: "."

runs:
  using: composite
  steps:
    - name: Launch the job
      shell: bash
      run: exec python3 -I "$GITHUB_ACTION_PATH/../../generator/muster/action/install.py" launch-job
      env:
        MUSTER_INPUT_STATE: ${{ inputs.state }}
        MUSTER_INPUT_WORKING_DIRECTORY: ${{ inputs.working-directory }}
