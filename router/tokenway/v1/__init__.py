"""The messages and the stub of the gRPC front door, written by scripts/generate_protos."""

__all__ = ["inference_pb2", "inference_pb2_grpc"]
