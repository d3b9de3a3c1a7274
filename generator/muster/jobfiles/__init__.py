"""A job file of any kind, read into a Job."""
