"""One module per command, each with a `command`. They import the rest of muster only when they run."""
