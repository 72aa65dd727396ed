"""The protocols that a worker serves."""
