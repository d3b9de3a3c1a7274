name: muster plan
description: Choose a suite's cells, check its budget, and give the matrix of its lanes. Needs no secrets.

inputs:
  suite:
    description: The suite in muster.yml. It may be left out where there is only one.
  only:
    description: Only the cells with these values, as an AXIS=VALUE on each line.
  inputs:
    description: The suite's inputs, as a NAME=VALUE on each line or as a JSON object.
  form:
    description: A generated workflow's own inputs, as JSON. They narrow the suite and set its inputs.
  generated-for:
    description: The cells, secrets and rights that a generated workflow lists. The step fails if muster.yml now needs others.
  token:
    description: A generated workflow's job token. With it, a run that another label started repeats an earlier verdict if it can.
  working-directory:
    description: The folder in which muster looks for muster.yml.
    default: "."

outputs:
  matrix:
    description: JSON for strategy.matrix. Each entry has a `lane`, its `cells`, the `minutes` that its jobs may take, and `job-minutes` for the whole job. Its other fields are for generated workflows.
    value: ${{ steps.muster.outputs.matrix }}
  cells:
    description: The chosen cells' ids, between spaces. Empty when `paths` chose none; GitHub fails on an empty matrix, so test for that.
    value: ${{ steps.muster.outputs.cells }}
  count:
    description: The number of chosen cells. It tells an empty `cells` from one that GitHub dropped for holding a secret's text.
    value: ${{ steps.muster.outputs.count }}
  repeats:
    description: With `token`, the id of the run whose verdict this one repeats. The step fails if that run did.
    value: ${{ steps.muster.outputs.repeats }}
  marker:
    description: With `token`, the name of the artifact by which a later run finds this one.
    value: ${{ steps.muster.outputs.marker }}
  inputs:
    description: The suite's inputs that were given, as a JSON object.
    value: ${{ steps.muster.outputs.inputs }}
  images:
    description: The images that the chosen cells use, as a JSON list for the build-image action's `image`.
    value: ${{ steps.muster.outputs.images }}
  partial:
    description: Whether some of the suite's cells were left out.
    value: ${{ steps.muster.outputs.partial }}

runs:
  using: composite
  steps:
    - name: Plan
      id: muster
      shell: bash
      run: exec python3 -I "$GITHUB_ACTION_PATH/../../generator/muster/action/install.py" plan
      env:
        MUSTER_INPUT_SUITE: ${{ inputs.suite }}
        MUSTER_INPUT_ONLY: ${{ inputs.only }}
        MUSTER_INPUT_INPUTS: ${{ inputs.inputs }}
        MUSTER_INPUT_FORM: ${{ inputs.form }}
        MUSTER_INPUT_GENERATED_FOR: ${{ inputs.generated-for }}
        MUSTER_INPUT_TOKEN: ${{ inputs.token }}
        MUSTER_INPUT_WORKING_DIRECTORY: ${{ inputs.working-directory }}
