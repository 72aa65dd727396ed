"""The gRPC door: the `tokenway.v1` service, around the same pipeline as the HTTP routes."""
