# An Azure ML command job. muster submits it as written, on the cell's compute.
$schema: https://azuremlschemas.azureedge.net/latest/commandJob.schema.json
code: ../src
command: python train.py --steps ${{inputs.steps}}
inputs:
  steps: 20
environment:
  image: python:3.12
resources:
  instance_count: 2
distribution:
  type: pytorch
  process_count_per_instance: 1
