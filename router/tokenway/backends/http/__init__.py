"""What the adapters of HTTP workers share."""
