"""The tenants and their keys, from `--tenants-file` and from flags.

A file that is a bare list is version 1. A later version will be a mapping with a `version`.
No message quotes a value other than a tenant's name, because a misplaced one can be a key.
"""

import argparse
import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, get_args

from tokenway.config.options import COUNT, ConfigError, bounded, did_you_mean
from tokenway.config.sources.raw import Value
from tokenway_pipeline.base.tenants import DEFAULT_TENANT, NAME, NAME_RULE, Priority, Tenant

if TYPE_CHECKING:
    import yaml

_HASHED = "sha256:"


@dataclass(frozen=True, slots=True)
class TenantList:
    by_name: dict[str, Tenant]  # `default` is always among them
    by_digest: dict[bytes, Tenant]


def key_digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


def read_tenants(
    path: str | None,
    named_keys: Sequence[str],
    api_key: str | None,
    admin_key: str | None,
    *,
    needs_keys: bool = False,
) -> TenantList:
    """`named_keys` are NAME:KEY. The file may describe a tenant whose key a flag gives."""
    keys: list[_Key] = []
    if api_key:
        keys.append(_Key(DEFAULT_TENANT.name, key_digest(api_key), "--api-key"))
    for number, pair in enumerate(named_keys, 1):
        name, colon, key = pair.partition(":")
        with _at(place := f"--tenant-api-key, value {number}"):
            if not colon:
                raise ValueError("write it as NAME:KEY")
            keys.append(_Key(_name(name.strip()), _digest(key.strip()), place))
    by_name = {name: Tenant(name) for name in (DEFAULT_TENANT.name, *(key.name for key in keys))}
    for tenant, its_keys, place in _read_file(path) if path else ():
        if needs_keys and its_keys is None and tenant.name not in by_name:
            raise ConfigError(f"{place}: this tenant needs keys; `keys: []` shuts it out")
        by_name[tenant.name] = tenant
        keys += its_keys or ()

    first: dict[bytes, _Key] = {}
    for each in keys:
        if (earlier := first.setdefault(each.digest, each)).name != each.name:
            cause = f"the tenant {earlier.name} has this key already ({earlier.place})"
            raise ConfigError(f"{each.place}: {cause}")
    if admin_key and admin_key != api_key and (shared := first.get(key_digest(admin_key))):
        raise ConfigError(f"{shared.place}: a tenant's key must differ from --admin-api-key")
    return TenantList(by_name, {digest: by_name[key.name] for digest, key in first.items()})


@dataclass(frozen=True, slots=True)
class _Key:
    name: str
    digest: bytes
    place: str


def _read_file(path: str) -> Iterator[tuple[Tenant, list[_Key] | None, str]]:
    import yaml

    from tokenway.config.sources.file import place_of, read_documents

    documents = read_documents(path, "--tenants-file", "a file with no tenants holds `[]`")
    if not documents:
        raise ConfigError(f"{path}: it has only comments; a file with no tenants holds `[]`")
    places: dict[str, str] = {}
    for document in documents:
        if not isinstance(document, yaml.SequenceNode):
            fields = document.value if isinstance(document, yaml.MappingNode) else ()
            cause = "write a list, in which each tenant begins with `- name: NAME`"
            if any(key.value == "version" for key, _ in fields):
                cause = "this release reads only version 1, which is a bare list with no `version`"
            raise ConfigError(f"{place_of(path, document)}: {cause}")
        for node in document.value:
            tenant, keys = _read_entry(path, node)
            place = place_of(path, node)
            if tenant.name in places:
                cause = f"the tenant {tenant.name} is listed already ({places[tenant.name]})"
                raise ConfigError(f"{place}: {cause}")
            places[tenant.name] = place
            yield tenant, keys, place


def _read_entry(path: str, entry: "yaml.Node") -> tuple[Tenant, list[_Key] | None]:
    import yaml

    from tokenway.config.sources.file import place_of, value_of

    if not isinstance(entry, yaml.MappingNode):
        raise ConfigError(f"{place_of(path, entry)}: begin a tenant with `- name: NAME`")
    fields: dict[str, Any] = {}
    digests: list[tuple[bytes, str]] | None = None
    seen = set()
    for label, node in entry.value:
        field, place = str(label.value).replace("-", "_").lower(), place_of(path, label)
        if field not in _FIELDS:
            hint = did_you_mean(field, _FIELDS) or f"; the fields are {', '.join(_FIELDS)}"
            raise ConfigError(f"{place}: a tenant has no such field{hint}")
        if field in seen:
            raise ConfigError(f"{place}: {field} is given twice; each tenant begins with `-`")
        seen.add(field)
        if (value := value_of(node, path)) in (None, ""):
            continue
        if field == "keys":
            digests = []
            for item in node.value if isinstance(node, yaml.SequenceNode) else [node]:
                with _at(f"{place_of(path, item)}: keys"):
                    digests.append((_digest(value_of(item, path)), place_of(path, item)))
        else:
            with _at(f"{place}: {field}"):
                fields[field] = _READERS[field](value)
    if "name" not in fields:
        raise ConfigError(f"{place_of(path, entry)}: this tenant needs a name")
    tenant = Tenant(**fields)
    if digests is None:
        return tenant, None
    return tenant, [_Key(tenant.name, digest, place) for digest, place in digests]


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ConfigError(f"{place}: {error}") from None


def _name(value: Value) -> str:
    if not isinstance(value, str) or not NAME.fullmatch(value):
        raise ValueError(NAME_RULE)
    return value


def _digest(key: Value | None) -> bytes:
    if not isinstance(key, str) or not re.fullmatch("[!-~]+", key):
        raise ValueError("a key is printable ASCII with no space, and is not empty")
    if not key.lower().startswith(_HASHED):
        return key_digest(key)
    if not re.fullmatch("[0-9a-fA-F]{64}", key[len(_HASHED) :]):
        raise ValueError(f"{_HASHED} must be followed by 64 hexadecimal digits")
    if (digest := bytes.fromhex(key[len(_HASHED) :])) == key_digest(""):
        raise ValueError("this is the hash of an empty key")
    return digest


def _priority(value: Value) -> str:
    if not isinstance(value, str) or value.lower() not in get_args(Priority):
        raise ValueError("must be high, normal or low")
    return value.lower()


def _models(value: Value) -> frozenset[str]:
    names = value.split(",") if isinstance(value, str) else value
    if not isinstance(names, list) or not all(isinstance(n, str) and n.strip() for n in names):
        raise ValueError("must be a list of models' names")
    return frozenset(str(name).strip() for name in names)


def _number(read: Callable[[str], float], rule: str) -> Callable[[Value], float]:
    def number(value: Value) -> float:
        try:
            return read(str(value))
        except argparse.ArgumentTypeError:
            raise ValueError(f"must be {rule}") from None

    return number


_LIMIT = _number(COUNT, "a whole number of at least 1; leave it out for no limit")
_READERS: dict[str, Callable[[Value], object]] = {
    "name": _name,
    "priority": _priority,
    "weight": _number(bounded(float, 0.001, 1e6), "a number from 0.001 to 1000000"),
    "models": _models,
    "max_concurrent_requests": _LIMIT,
    "tokens_per_minute": _LIMIT,
}
_FIELDS = ("keys", *_READERS)
