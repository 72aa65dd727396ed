"""The messages and the stub of the gRPC front door, written by scripts/generate_protos."""
