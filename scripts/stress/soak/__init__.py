"""The run behind `scripts/soak`."""
