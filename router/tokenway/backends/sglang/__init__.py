"""SGLang's three protocols.

- `grpc_*` is the `SglangScheduler` service.
- `api_*` is `sglang.api.v1.SglangService`, the gRPC service of SGLang 1.0's Rust server.
- `http_adapter` is its HTTP routes, where the engine tokenizes and writes the reply.
"""
