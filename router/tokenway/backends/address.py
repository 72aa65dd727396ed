"""A worker's URL."""

from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

_DEFAULT_PORTS = {"grpc": None, "grpcs": None, "http": 80, "https": 443}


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
