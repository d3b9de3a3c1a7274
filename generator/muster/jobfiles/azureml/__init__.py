"""Azure ML command jobs, converted so that they run without Azure ML."""
