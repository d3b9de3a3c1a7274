"""What platforms share that reach each node through the input and output of a command."""
