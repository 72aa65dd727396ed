"""A worker as the stock `SglangScheduler` gRPC service."""
