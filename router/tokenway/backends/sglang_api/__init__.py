"""SGLang 1.0 over gRPC: the `sglang.api.v1.SglangService` service of its Rust server."""
