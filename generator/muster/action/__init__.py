"""What the composite actions run: the installer, and the step from their inputs to a command."""
