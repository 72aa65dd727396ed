"""What the adapters of gRPC workers share."""
