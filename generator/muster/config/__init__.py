"""muster.yml, read and validated into a typed model."""
