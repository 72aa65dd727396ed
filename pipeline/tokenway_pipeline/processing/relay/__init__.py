"""Passes on the reply of a worker that writes it itself."""
