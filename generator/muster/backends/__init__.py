"""How a workload runs on nodes."""
