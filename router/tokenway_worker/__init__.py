"""`tokenway worker`: the embedded model and the simulator, behind SGLang's gRPC protocol."""
