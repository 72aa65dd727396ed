"""Where a worker listens, and what it takes to be let in."""

import re
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import urlsplit

from tokenway.config.tls import ClientTls

_DEFAULT_PORTS = {"grpc": None, "grpcs": None, "http": 80, "https": 443}

_METADATA_NAME = re.compile(r"[0-9a-z_.-]+(?<!-bin)")
_METADATA_VALUE = re.compile(r"([!-~]([ -~]*[!-~])?)?")


@dataclass(frozen=True, slots=True)
class Address:
    """Two spellings of one URL give equal addresses."""

    scheme: str
    host: str
    port: int

    @classmethod
    def parse(cls, url: str) -> Self:
        if "@" in url:  # Not quoted, since what comes before it can be a password.
            raise ValueError("a worker's URL cannot hold '@'; a key goes in --worker-api-key")
        wrong = f"{url[:200]!r} is not like grpc://HOST:PORT or http://HOST:PORT (grpcs, https)"
        try:
            parts = urlsplit(url.strip())
            port = parts.port or _DEFAULT_PORTS.get(parts.scheme)
        except ValueError:
            raise ValueError(wrong) from None
        # OpenAI's clients are given a server's URL with /v1, so that is how people know it.
        paths = ("", "v1") if parts.scheme.startswith("http") else ("",)
        extras = parts.path.strip("/") not in paths or parts.query or parts.fragment
        host = parts.hostname or ""
        is_host = host.isascii() and host.translate(dict.fromkeys(b".-_:%")).isalnum()
        if parts.scheme not in _DEFAULT_PORTS or not is_host or not port or extras:
            raise ValueError(wrong)
        return cls(parts.scheme, host, port)

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}"

    @property
    def is_http(self) -> bool:
        return self.scheme.startswith("http")

    @property
    def uses_tls(self) -> bool:
        return self.scheme.endswith("s")


@dataclass(frozen=True, slots=True)
class Endpoint:
    """One server. An IPv6 `host` has no brackets; `metadata` goes on every call."""

    host: str
    port: int
    connect_timeout: float = 10.0
    tls: ClientTls | None = None
    metadata: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    admin_key: str | None = field(default=None, repr=False)  # for the engine's HTTP controls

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
