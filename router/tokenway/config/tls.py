"""Certificates, keys and authorities. They are held in memory, since the files can turn bad."""

import errno
import os
import ssl
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, Self


@dataclass(frozen=True, slots=True)
class KeyPair:
    chain: bytes
    key: bytes = field(repr=False)

    @classmethod
    def read(cls, cert_path: str | None, key_path: str | None) -> Self:
        """Without `key_path`, the certificate's file holds the key too."""
        if not cert_path:
            raise ValueError("a key needs its certificate")
        chain = Path(cert_path).read_bytes()
        pair = cls(chain, Path(key_path).read_bytes() if key_path else chain)
        try:
            pair.server_context()
        except OSError as error:
            # Some faults of a file come as the pipe's "Illegal seek", which would mislead.
            cause = "" if error.errno == errno.ESPIPE else f": {error}"
            files = " and ".join(filter(None, (cert_path, key_path)))
            needed = "a whole PEM certificate with its own key, unencrypted"
            raise ValueError(f"{files} must hold {needed}{cause}") from None
        return pair

    def server_context(self) -> ssl.SSLContext:
        return self.load_into(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))

    def load_into(self, context: ssl.SSLContext) -> ssl.SSLContext:
        with _as_path(self.chain) as chain, _as_path(self.key) as key:
            context.load_cert_chain(chain, key, password="")  # or it would ask at the terminal
        return context


@dataclass(frozen=True, slots=True)
class ClientPem:
    authorities: str = ""  # Without any, the system's are trusted.
    pair: KeyPair | None = None

    @classmethod
    def read(
        cls, ca_paths: Sequence[str], cert_path: str | None = None, key_path: str | None = None
    ) -> Self:
        pair = KeyPair.read(cert_path, key_path) if cert_path or key_path else None
        return cls("\n".join(map(_read_authorities, ca_paths)), pair)

    def context(self, alpn: Sequence[str]) -> ssl.SSLContext:
        """It checks the server's certificate and name."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if self.authorities:
            context.load_verify_locations(cadata=self.authorities)
        else:
            context.load_default_certs()
        if alpn:
            context.set_alpn_protocols(alpn)
        return self.pair.load_into(context) if self.pair else context


class ServerTls:
    """Each new connection uses what `pair` is by then."""

    def __init__(self, pair: KeyPair) -> None:
        self.pair = pair
        context_of = lru_cache(1)(KeyPair.server_context)
        self.context = _CurrentContext(ssl.PROTOCOL_TLS_SERVER, lambda: context_of(self.pair))


class ClientTls:
    """Each new connection uses what `pem` is by then."""

    def __init__(self, pem: ClientPem) -> None:
        self.pem = pem
        self._context_of = lru_cache(2)(ClientPem.context)  # for HTTP/1.1 and HTTP/2

    def context(self, alpn: Sequence[str] = ()) -> ssl.SSLContext:
        return _CurrentContext(
            ssl.PROTOCOL_TLS_CLIENT, lambda: self._context_of(self.pem, tuple(alpn))
        )


class _CurrentContext(ssl.SSLContext):
    """Servers and connection pools keep one context for life, and a context cannot unlearn an
    authority. An event loop asks it only for `wrap_bio`, which this one passes on."""

    def __init__(self, protocol: int, current: Callable[[], ssl.SSLContext]) -> None:
        self._current = current

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        return self._current().wrap_bio(*arguments, **options)


def _read_authorities(path: str) -> str:
    # The comments of a bundle can be in any script.
    text = Path(path).read_bytes().decode("ascii", "ignore")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=text)
    except (ssl.SSLError, ValueError) as error:
        raise ValueError(f"{path} must hold whole PEM certificates: {error}") from None
    return text


@contextmanager
def _as_path(data: bytes) -> Iterator[str]:
    """`load_cert_chain` takes only paths. A pipe keeps the key off the disk."""
    reading, writing = os.pipe()
    with open(reading, "rb"):
        with open(writing, "wb", buffering=0) as pipe:
            os.set_blocking(writing, False)
            if pipe.write(data) != len(data):
                raise ValueError(f"{len(data)} bytes are too many for a certificate or a key")
        yield f"/dev/fd/{reading}"
