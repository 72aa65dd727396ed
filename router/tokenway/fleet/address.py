"""A worker's URL."""

from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

_SCHEMES = ("grpc",)


@dataclass(frozen=True, slots=True)
class Address:
    """Two spellings of one URL give equal addresses."""

    scheme: str
    host: str
    port: int

    @classmethod
    def parse(cls, url: str) -> Self:
        expected = " or ".join(f"{scheme}://HOST:PORT" for scheme in _SCHEMES)
        try:
            parts = urlsplit(url.strip())
            port = parts.port
        except ValueError as error:
            raise ValueError(f"{url!r} is not like {expected}: {error}") from None
        extras = parts.path.strip("/") or parts.query or parts.fragment or parts.username
        if parts.scheme not in _SCHEMES or not parts.hostname or not port or extras:
            raise ValueError(f"{url!r} is not like {expected}")
        return cls(parts.scheme, parts.hostname, port)
