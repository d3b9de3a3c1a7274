"""The five steps, sweep, retry and fallback, written once against the protocols."""
