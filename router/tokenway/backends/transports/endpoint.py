"""Where a worker listens, and what it takes to be let in."""

import re
import ssl
from collections.abc import Sequence
from dataclasses import dataclass, field

_METADATA_NAME = re.compile(r"[0-9a-z_.-]+(?<!-bin)")
_METADATA_VALUE = re.compile(r"([!-~]([ -~]*[!-~])?)?")


@dataclass(frozen=True, slots=True)
class ClientTls:
    """PEM files. Without `ca_paths` the system's authorities are trusted."""

    ca_paths: tuple[str, ...] = ()
    cert_path: str | None = None
    key_path: str | None = None  # None when the certificate's file holds the key too

    def __post_init__(self) -> None:
        if self.key_path and not self.cert_path:
            raise ValueError("a client key needs its certificate")

    def context(self, alpn: Sequence[str] = ()) -> ssl.SSLContext:
        """Read the files into a context that checks the server's certificate and name."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        for path in self.ca_paths:
            context.load_verify_locations(path)
        if not self.ca_paths:
            context.load_default_certs()
        if self.cert_path:
            context.load_cert_chain(self.cert_path, self.key_path)
        if alpn:
            context.set_alpn_protocols(alpn)
        return context


@dataclass(frozen=True, slots=True)
class Endpoint:
    """One gRPC server. An IPv6 `host` has no brackets; `metadata` goes on every call."""

    host: str
    port: int
    connect_timeout: float = 10.0
    tls: ClientTls | None = None
    metadata: tuple[tuple[str, str], ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        # Checked here because grpcio's own complaint would quote the value, which can be a key.
        for name, value in self.metadata:
            if not _METADATA_NAME.fullmatch(name):
                raise ValueError("a metadata name must be a lower-case token, not ending in -bin")
            if not _METADATA_VALUE.fullmatch(value):
                raise ValueError(f"the value of {name} must be printable ASCII with no outer space")

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
