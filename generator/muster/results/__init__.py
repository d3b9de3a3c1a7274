"""From a job's events and files to its verdict, coverage, JUnit and summary."""
