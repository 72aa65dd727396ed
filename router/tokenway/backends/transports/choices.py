"""The transports by the names that `--grpc-transport` takes."""

from collections.abc import Callable

from tokenway.backends.transports.endpoint import Endpoint
from tokenway.backends.transports.grpcio import GrpcioTransport
from tokenway.backends.transports.http2.transport import Http2Transport
from tokenway.backends.transports.interface import Transport

TRANSPORTS: dict[str, Callable[[Endpoint], Transport]] = {
    "http2": Http2Transport,
    "grpcio": GrpcioTransport,
}
