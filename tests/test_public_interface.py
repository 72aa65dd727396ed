"""A name that is pinned here is a promise: it may be added to, and never removed or changed."""

import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest

import tokenway

LAUNCHER = {"RouterArgs", "launch_router", "main", "parse_router_args"}
MODULES = {
    "tokenway": {"Policy", "Query", "Worker"},
    "tokenway.launch_router": LAUNCHER,
    "tokenway.v1": {"inference_pb2", "inference_pb2_grpc"},
    "sglang_router": {"__version__", "launch_router", "launch_server", "router_args"},
    "sglang_router.launch_router": LAUNCHER,
    "sglang_router.launch_server": {"RouterArgs", "launch_router"},
    "sglang_router.router_args": {"RouterArgs"},
}
# A method has the names of its parameters.
MEMBERS = {
    "Policy": {
        "score": ["query", "workers"],
        "picked": ["query", "worker"],
        "holds_requests": None,
    },
    "Query": {
        "prompt_tokens": None,
        "routing_key": None,
        "cached_tokens": ["workers"],
        "queued_tokens": ["workers"],
    },
    "Worker": dict.fromkeys(["url", "dp_rank", "role", "requests", "kv_tokens"]),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_public_module_exports_just_its_names(name):
    # The stand-in is imported where it lies, so that it shadows nothing for other tests.
    module = import_module(name.replace("sglang_router", "tokenway.compat.sglang_router"))
    exported = {}
    exec(f"from {module.__name__} import *", exported)
    assert exported.keys() - {"__builtins__"} == MODULES[name]


@pytest.mark.parametrize("name", MEMBERS)
def test_a_public_class_keeps_its_members(name):
    for member, parameters in MEMBERS[name].items():
        value = getattr(getattr(tokenway, name), member)
        found = list(inspect.signature(value).parameters)[1:] if callable(value) else None
        assert found == parameters, member


def test_the_docs_list_the_same_names():
    page = (Path(__file__).parents[1] / "docs/architecture.md").read_text()
    section = page.split("## The public Python interface")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `([\w.]+)` \|([^|]*)\|", section, re.MULTILINE)
    listed = {name: set(re.findall(r"`(\w+)`", cell)) for name, cell in rows}
    assert listed == MODULES | {name: set(members) for name, members in MEMBERS.items()}
