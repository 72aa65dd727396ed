"""What happens to a request inside a worker, whatever its protocol and its engine."""
