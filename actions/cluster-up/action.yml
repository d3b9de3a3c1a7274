name: muster cluster-up
description: Bring up the clusters that a suite's cells need, and run their `prepare` steps.

inputs:
  suite:
    description: The suite in muster.yml. It may be left out where there is only one.
  only:
    description: Only the cells with these values, as an AXIS=VALUE on each line.
  cells:
    description: Only these cells, as ids between spaces.
  inputs:
    description: The suite's inputs, as a NAME=VALUE on each line or as a JSON object.
  images:
    description: The folder with the digests that the build-image action wrote.
  prepare:
    description: Run the `prepare` steps, which may need the images.
    default: "true"
  working-directory:
    description: The folder in which muster looks for muster.yml.
    default: "."

runs:
  using: composite
  steps:
    - name: Bring up the cluster
      shell: bash
      run: exec python3 -I "$GITHUB_ACTION_PATH/../../generator/muster/action/install.py" cluster-up
      env:
        MUSTER_INPUT_SUITE: ${{ inputs.suite }}
        MUSTER_INPUT_ONLY: ${{ inputs.only }}
        MUSTER_INPUT_CELLS: ${{ inputs.cells }}
        MUSTER_INPUT_INPUTS: ${{ inputs.inputs }}
        MUSTER_INPUT_IMAGES: ${{ inputs.images }}
        MUSTER_INPUT_PREPARE: ${{ inputs.prepare }}
        MUSTER_INPUT_WORKING_DIRECTORY: ${{ inputs.working-directory }}
