- id: muster-generate
  name: muster generate --check
  description: Fails when the generated workflows no longer follow from muster.yml and its job files.
  entry: muster generate --check
  language: python
  pass_filenames: false
  # Deleting or adding any file can change what a job glob matches.
  always_run: true
