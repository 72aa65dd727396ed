"""Ways to carry a server-streaming gRPC call."""
