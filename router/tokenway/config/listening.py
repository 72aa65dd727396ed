"""Where the router listens."""

from dataclasses import dataclass

from tokenway.options import PORT, option

LISTENING = "Listening"


@dataclass
class ListeningFlags:
    host: str = option("127.0.0.1", LISTENING, "address to listen on")
    port: int = option(30000, LISTENING, "port to listen on", type=PORT)
    grpc_port: int | None = option(
        None, LISTENING, "port that serves gRPC too; see docs/grpc.md", type=PORT
    )
