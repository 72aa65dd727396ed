"""The run behind `scripts/chaos`."""
