import codecs
import hashlib

import pytest

from tests.support.docs import example
from tokenway.config import RouterConfig
from tokenway.config.options import ConfigError
from tokenway.config.tenants import key_digest
from tokenway.launch_router import parse_router_args
from tokenway_pipeline.base.tenants import Tenant


def hashed(key):
    return "sha256:" + hashlib.sha256(key.encode()).hexdigest()


@pytest.fixture
def read(tmp_path):
    def read_text(text, **flags):
        path = tmp_path / "tenants.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return RouterConfig(tenants_file=str(path), **flags).read_tenants()

    return read_text


def owners(listed, *keys):
    return [listed.by_digest[key_digest(key)].name for key in keys]


VERSION_1 = """\
- name: chat
  keys: [k-chat]
  priority: high
  weight: 2
  models: [llama]
  max_concurrent_requests: 200
  tokens_per_minute: 500000
- name: batch
  keys: [sha256:ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad]
"""


@pytest.mark.parametrize(
    "saved",
    [
        VERSION_1,
        codecs.BOM_UTF8 + VERSION_1.replace("\n", "\r\n").encode(),
        VERSION_1.encode("utf-16"),
        f"---\n{VERSION_1}  models: null\n  weight: ~\n  priority:\n---\n",
        VERSION_1.replace("[k-chat]", "k-chat").replace("[llama]", "llama").replace("high", "High"),
        VERSION_1.replace("500000", "5e+05").replace("max_concurrent_", "max-concurrent-"),
    ],
    ids=["plain", "bom-crlf", "utf-16", "nulls", "scalars", "spellings"],
)
def test_the_first_format_is_read(read, saved):
    listed = read(saved)
    assert listed.by_name == {
        "default": Tenant("default"),
        "chat": Tenant("chat", "high", 2, frozenset({"llama"}), 200, 500_000),
        "batch": Tenant("batch"),
    }
    assert owners(listed, "k-chat", "abc") == ["chat", "batch"]
    assert len(listed.by_digest) == 2


def test_the_documented_file_is_read(read):
    listed = read(example("tenants.md", "name: chat"))
    assert owners(listed, "k-chat", "k-batch") == ["chat", "batch"]


def test_what_looks_like_a_number_stays_text(read):
    listed = read("- {name: 010, keys: [007, 1e3, no, 1:30], models: [3.10]}")
    assert owners(listed, "007", "1e3", "no", "1:30") == ["010"] * 4
    assert listed.by_name["010"].models == {"3.10"}


def test_the_file_describes_the_tenants_of_flags(read):
    text = "- {name: default, priority: low}\n- {name: a, weight: 3}\n- {name: out, keys: []}"
    listed = read(text, api_key="k", tenant_api_keys=["a:k:1", f"b:{hashed('k2')}", "a:k3"])
    assert owners(listed, "k", "k:1", "k2", "k3") == ["default", "a", "b", "a"]
    assert listed.by_digest[key_digest("k")].priority == "low"
    assert listed.by_digest[key_digest("k3")].weight == 3


A = "- name: a\n  keys: [SECRET]\n"
FAULTS = [
    ("", "is empty"),
    ("# later\n", "only comments"),
    ("tenants:\n" + A, "line 1: write a list"),
    ("version: 2\ntenants: []", "line 1: this release reads only version 1"),
    ("- SECRET", "line 1: begin a tenant"),
    ("- keys: [SECRET]", "line 1: this tenant needs a name"),
    (A + "- name: b", "line 3: this tenant needs keys"),
    (A + "- name: b\n  keys: null", "line 3: this tenant needs keys"),
    (A + "- name: a\n  keys: [x]", r"line 3: the tenant a is listed already \(.*line 1"),
    (A + "- name: b\n  keys:\n  - x\n  - SECRET", r"line 6: the tenant a has this key .*line 2"),
    (A + f"- name: b\n  keys: [{hashed('SECRET')}]", "line 4: the tenant a has this key"),
    ("- name: a\n  keys: [SECRET-api]", r"line 2: the tenant default has .*\(--api-key\)"),
    (f"- name: a\n  keys: [{hashed('SECRET-admin')}]", "line 2: .* differ from --admin-api-key"),
    (A + "  name: b", "line 3: name is given twice"),
    (A + "  wieght: 2", "line 3: a tenant has no such field; did you mean weight"),
    (A + "  SECRET:", "line 3: a tenant has no such field; the fields are"),
    (A + "  priority: SECRET", "line 3: priority: must be high, normal or low"),
    *((A + f"  weight: {bad}", "line 3: weight: must be") for bad in (0, -1, "nan", "SECRET")),
    (A + "  tokens_per_minute: 1.5", "line 3: tokens_per_minute: must be a whole number"),
    (A + "  max_concurrent_requests: 0", "line 3: max_concurrent_requests: .*leave it out"),
    (A + "  models: {SECRET: 1}", "line 3: models: must be a list"),
    *((f"- name: {bad}\n  keys: [x]", "line 1: name: ") for bad in ("a/b", '"a\\n"', "é", "[a]")),
    ("- name: a\n  keys: SECRET, two", "line 2: keys: a key is printable ASCII with no space"),
    ("- name: a\n  keys: ['']", "line 2: keys: .*not empty"),
    ("- name: a\n  keys: [sha256: SECRET]", "line 2: keys: "),
    ("- name: a\n  keys: [sha256:SECRET]", "line 2: keys: .*64 hexadecimal"),
    (f"- name: a\n  keys: [{hashed('')}]", "line 2: keys: this is the hash of an empty key"),
    ("- name: a\n  keys: [*SECRET]", "line 2: this is not YAML"),
    ("- name: a\n  keys: [!SECRET x]", "line 2: .*needs quotes"),
    ("- name: a\n  keys: [SECRET\n- name: b", "line 2 to 3: this is not YAML"),
]


@pytest.mark.parametrize(("text", "message"), FAULTS, ids=range(len(FAULTS)))
def test_a_fault_has_its_line_and_no_key(read, text, message):
    with pytest.raises(ConfigError, match=message) as raised:
        read(text, api_key="SECRET-api", admin_api_key="SECRET-admin")
    assert "SECRET" not in str(raised.value).upper()


@pytest.mark.parametrize("pairs", [["SECRET"], ["a:"], [":SECRET"], ["a:SECRET", "b:SECRET"]])
def test_a_fault_in_a_flag_shows_no_key(pairs):
    with pytest.raises(ConfigError, match=f"--tenant-api-key, value {len(pairs)}") as raised:
        RouterConfig(tenant_api_keys=pairs).check()
    assert "SECRET" not in str(raised.value)


def test_the_flag_repeats_and_is_not_shown():
    config = parse_router_args(["--tenant-api-key", "a:SECRET1", "--tenant-api-key=b:SECRET2"])
    assert owners(config.read_tenants(), "SECRET1", "SECRET2") == ["a", "b"]
    assert "SECRET" not in repr(config)


def test_there_is_no_cache_to_isolate_without_tenants():
    with pytest.raises(ConfigError, match="--isolate-tenant-caches needs"):
        RouterConfig(isolate_tenant_caches=True).check()
