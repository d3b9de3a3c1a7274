"""Azure ML job files: for the service as they are, or command jobs converted so that they run without it."""
