"""SGLang's three protocols.

- `grpc_*` is the `SglangScheduler` service.
- `api_*` is `sglang.api.v1.SglangService`, the gRPC service of SGLang 1.0's Rust server.
- `http_*` is its HTTP routes. They take a client's own body, or a sample's ids on `/generate`.
"""
