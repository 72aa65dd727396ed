"""Keys and certificates, towards clients and towards workers."""

import re
import ssl
from collections.abc import Sequence
from dataclasses import dataclass

from tokenway.config.options import ConfigError, option
from tokenway.config.tenants import TenantList, read_tenants

ACCESS = "Access"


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


@dataclass
class AccessFlags:
    api_key: str | None = option(None, ACCESS, "key that clients must send", secret=True)
    admin_api_key: str | None = option(
        None, ACCESS, "key for the admin routes; else --api-key", secret=True
    )
    tenants_file: str | None = option(
        None, ACCESS, "a YAML list of tenants, with their keys and limits", metavar="FILE"
    )
    tenant_api_keys: list[str] = option(
        [], ACCESS, "a tenant's key", flag="tenant_api_key", secret=True, metavar="NAME:KEY"
    )
    trust_tenant_header: bool = option(
        False, ACCESS, "where clients have no keys, let a gateway's header name the tenant"
    )
    tenant_header_name: str = option("x-smg-tenant-id", ACCESS, "that header", metavar="NAME")
    worker_api_key: str | None = option(None, ACCESS, "key to send to workers", secret=True)
    worker_admin_api_key: str | None = option(
        None, ACCESS, "key for the HTTP workers' aborts, flushes and weight updates", secret=True
    )
    server_cert_path: str | None = option(
        None, ACCESS, "certificate with which to serve HTTPS", flag="tls_cert_path", metavar="FILE"
    )
    server_key_path: str | None = option(
        None, ACCESS, "its key", flag="tls_key_path", metavar="FILE"
    )
    ca_cert_paths: list[str] = option(
        [], ACCESS, "authorities to trust for grpcs:// and https:// workers", metavar="FILE"
    )
    client_cert_path: str | None = option(
        None, ACCESS, "certificate to show workers", metavar="FILE"
    )
    client_key_path: str | None = option(None, ACCESS, "its key", metavar="FILE")

    def check(self) -> None:
        for name in ("api_key", "admin_api_key", "worker_api_key", "worker_admin_api_key"):
            key = getattr(self, name)
            if key is not None and not (
                key.isascii() and key.isprintable() and key.strip() == key != ""
            ):
                flag = name.replace("_", "-")
                raise ConfigError(
                    f"--{flag} must be printable ASCII, not empty, with no outer space"
                )
        if not re.fullmatch(r"[A-Za-z0-9_.-]+", self.tenant_header_name):
            raise ConfigError("--tenant-header-name must be the name of a header")
        self.read_tenants()
        try:
            if self.ca_cert_paths or self.client_cert_path or self.client_key_path:
                self.worker_tls().context()
        except (OSError, ValueError) as error:
            flags = "--ca-cert-paths, --client-cert-path, --client-key-path"
            raise ConfigError(f"{flags}: {error}") from None

    def read_tenants(self) -> TenantList:
        """Reads the file anew at each call."""
        return read_tenants(
            self.tenants_file, self.tenant_api_keys, self.api_key, self.admin_api_key
        )

    def server_tls(self) -> ssl.SSLContext | None:
        if not self.server_cert_path and not self.server_key_path:
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.server_cert_path or "", self.server_key_path)
        except OSError as error:
            raise ConfigError(f"--tls-cert-path, --tls-key-path: {error}") from None
        return context

    def worker_tls(self) -> ClientTls:
        return ClientTls(tuple(self.ca_cert_paths), self.client_cert_path, self.client_key_path)
