"""vLLM over gRPC: the `VllmEngine` service."""
