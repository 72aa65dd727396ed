"""SGLang over gRPC: the `SglangScheduler` service."""
