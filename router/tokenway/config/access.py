"""Keys and certificates, towards clients and towards workers."""

import re
from dataclasses import dataclass

from tokenway.config.options import ConfigError, option
from tokenway.config.tenants import TenantList, read_tenants
from tokenway.config.tls import ClientPem, KeyPair

ACCESS = "Access"
TENANT_HEADER = "x-smg-tenant-id"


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
    tenant_header_name: str = option(TENANT_HEADER, ACCESS, "that header", metavar="NAME")
    isolate_tenant_caches: bool = option(False, ACCESS, "give each tenant its own cache salt")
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

    @property
    def has_tenants(self) -> bool:
        return bool(self.tenants_file or self.tenant_api_keys or self.trust_tenant_header)

    @property
    def may_have_client_keys(self) -> bool:
        return bool(self.api_key or self.tenant_api_keys or self.tenants_file)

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
        if self.isolate_tenant_caches and not self.has_tenants:
            raise ConfigError(
                "--isolate-tenant-caches needs --tenants-file, --tenant-api-key or "
                "--trust-tenant-header"
            )
        self.read_tenants()
        self.read_worker_tls()

    def read_tenants(self) -> TenantList:
        """Reads the file anew at each call."""
        return read_tenants(
            self.tenants_file,
            self.tenant_api_keys,
            self.api_key,
            self.admin_api_key,
            needs_keys=not self.trust_tenant_header,
        )

    def read_server_tls(self) -> KeyPair | None:
        if not self.server_cert_path and not self.server_key_path:
            return None
        try:
            return KeyPair.read(self.server_cert_path, self.server_key_path)
        except (OSError, ValueError) as error:
            raise ConfigError(f"--tls-cert-path, --tls-key-path: {error}") from None

    def read_worker_tls(self) -> ClientPem:
        try:
            return ClientPem.read(self.ca_cert_paths, self.client_cert_path, self.client_key_path)
        except (OSError, ValueError) as error:
            flags = "--ca-cert-paths, --client-cert-path, --client-key-path"
            raise ConfigError(f"{flags}: {error}") from None
