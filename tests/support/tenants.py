"""Routers with tenants. A tenant's key is `k-NAME`."""

import yaml


def key_of(name):
    return {"headers": {"Authorization": f"Bearer k-{name}"}}


ADMIN = key_of("admin")


def tenant_flags(folder, **tenants):
    """Writes a file with these tenants and their fields, and gives the flags for a router."""
    entries = [{"name": name, "keys": [f"k-{name}"], **more} for name, more in tenants.items()]
    path = folder / "tenants.yaml"
    path.write_text(yaml.safe_dump(entries))
    return {"tenants_file": str(path), "admin_api_key": "k-admin"}
