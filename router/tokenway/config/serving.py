"""Where the router listens, how many processes serve, and where they keep their state."""

import re
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from tokenway.config.options import PORT, ConfigError, bounded, option

LISTENING = "Listening"
_USUAL_PORTS = {"http": 80, "https": 443}


@dataclass
class ListeningFlags:
    host: str = option("127.0.0.1", LISTENING, "address to listen on")
    port: int = option(30000, LISTENING, "port to listen on", type=PORT)
    grpc_port: int | None = option(
        None, LISTENING, "port that serves gRPC too; see docs/grpc.md", type=PORT
    )
    cors_allowed_origins: list[str] = option(
        [], LISTENING, "origins whose pages may call the router, or * alone", metavar="ORIGIN"
    )

    def check(self) -> None:
        self.allowed_origins()

    def allowed_origins(self) -> set[str]:
        """As browsers write them."""
        given = set(" ".join(self.cors_allowed_origins).replace(",", " ").split())
        if "*" in given and len(given) > 1:
            raise ConfigError("--cors-allowed-origins: * allows every origin, so give it alone")
        return given if "*" in given else set(map(_as_origin, given))


def _as_origin(text: str) -> str:
    with suppress(ValueError):
        url = urlsplit(text)
        if url.scheme and url.hostname and not url.path.strip("/") and not set("*@?#") & set(text):
            host = url.hostname.encode("idna").decode()
            port = "" if url.port in (None, _USUAL_PORTS.get(url.scheme)) else f":{url.port}"
            return f"{url.scheme}://{f'[{host}]' if ':' in host else host}{port}"
    raise ConfigError(
        f"--cors-allowed-origins: {text.rpartition('@')[2]!r} is no origin; give a scheme, a whole "
        "host name and perhaps a port, as in https://app.example.com"
    )


SHARING = "Processes and replicas"
_DEFAULT_NAMESPACE = "default"


@dataclass
class SharingFlags:
    processes: int = option(1, SHARING, "how many serve the port", type=bounded(int, 1, 256))
    state_url: str | None = option(
        None,
        SHARING,
        "the Valkey or Redis through which replicas share their state",
        secret=True,
        metavar="URL",
    )
    state_namespace: str = option(
        _DEFAULT_NAMESPACE, SHARING, "keeps fleets apart in one store", metavar="NAME"
    )

    def check(self) -> None:
        if self.processes < 1:
            raise ConfigError("--processes must be at least 1")
        if not re.fullmatch(r"[\w./-]{1,128}", self.state_namespace, re.ASCII):
            raise ConfigError("--state-namespace takes 1 to 128 letters, digits, or any of _ . / -")
        if self.state_namespace != _DEFAULT_NAMESPACE and not self.state_url:
            raise ConfigError("--state-namespace needs --state-url")


STORING = "The store"
_TEN_YEARS = 315_360_000


@dataclass
class StoringFlags:
    state_dir: str | None = option(
        None,
        STORING,
        "a folder in which the store lasts through restarts; without it the file is temporary",
        metavar="PATH",
    )
    store_max_mb: float = option(
        1000.0,
        STORING,
        "the store's size, beyond which the oldest entries go",
        type=bounded(float, 0.001, 10**7),
    )
    response_ttl_secs: float = option(
        86400.0, STORING, "how long a response is kept", type=bounded(float, 0.001, _TEN_YEARS)
    )
    disable_response_store: bool = option(
        False, STORING, "keep no response of /v1/responses, and so no prompt"
    )

    def check(self) -> None:
        if self.state_dir and getattr(self, "state_url", None):
            raise ConfigError("--state-dir does not go with --state-url, which holds the store")
