"""Runs Miles, an RL trainer, beside the router: for `scripts/check_miles` and the benchmark."""
