"""Reads `--state-url`. No error quotes it, or the library's words about it: it holds a password."""

from contextlib import suppress
from urllib.parse import urlsplit

from valkey.asyncio import Valkey
from valkey.exceptions import ValkeyError

from tokenway.options import ConfigError

_CONNECT_SECONDS = 2.0


def client_for(url: str, timeout: float) -> Valkey:
    with suppress(ValueError, TypeError, ValkeyError):
        parts = urlsplit(url := url.strip())
        # After a slash or a hash in the password, its beginning would pass for the host.
        is_whole = parts.hostname and "@" not in parts.path + parts.query + parts.fragment
        if is_whole or parts.scheme == "unix":
            client: Valkey = Valkey.from_url(
                url, socket_timeout=timeout, socket_connect_timeout=_CONNECT_SECONDS
            )
            pool = client.connection_pool
            pool.connection_class(**pool.connection_kwargs)  # Checks the options; opens nothing.
            return client
    raise ConfigError(
        "--state-url is not like redis://[[USER]:PASSWORD@]HOST[:PORT][/DB] (rediss, valkey, "
        "valkeys) or unix://PATH; percent-encode the password's special characters"
    )
