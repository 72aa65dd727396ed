"""Failure and endurance runs over real processes. Like the benchmark, they need Linux."""
