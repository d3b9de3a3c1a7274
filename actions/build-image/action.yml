name: muster build-image
description: Build a suite's images for this commit, push them, and write their digests.

inputs:
  suite:
    description: The suite in muster.yml. It may be left out where there is only one.
  inputs:
    description: The suite's inputs, as a NAME=VALUE on each line or as a JSON object.
  image:
    description: Only this image, as the plan action's `images` names it.
  out:
    description: The folder for the digests.
  working-directory:
    description: The folder in which muster looks for muster.yml.
    default: "."

runs:
  using: composite
  steps:
    - name: Build and push
      shell: bash
      run: exec python3 -I "$GITHUB_ACTION_PATH/../../generator/muster/action/install.py" build-image
      env:
        MUSTER_INPUT_SUITE: ${{ inputs.suite }}
        MUSTER_INPUT_INPUTS: ${{ inputs.inputs }}
        MUSTER_INPUT_IMAGE: ${{ inputs.image }}
        MUSTER_INPUT_OUT: ${{ inputs.out }}
        MUSTER_INPUT_WORKING_DIRECTORY: ${{ inputs.working-directory }}
