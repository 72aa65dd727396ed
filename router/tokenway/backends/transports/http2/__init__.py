"""gRPC streams read straight from HTTP/2 frames, with no task or queue for a message."""
