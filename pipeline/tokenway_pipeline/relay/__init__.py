"""Passes a client's body to an HTTP worker, and that worker's own reply back."""
