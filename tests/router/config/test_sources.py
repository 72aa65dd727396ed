import dataclasses
import json
import re

import pytest

from tests.support.docs import example
from tokenway.cli import router_parser, worker_parser
from tokenway.config import RouterConfig
from tokenway.config.options import ConfigError

EXAMPLE = example("configuration.md", "pd_disaggregation")
MEANING = RouterConfig(
    host="0.0.0.0",
    port=8000,
    pd_disaggregation=True,
    prefill_urls=[("grpc://10.0.0.1:31000", 8998), ("grpc://10.0.0.2:31000", None)],
    decode_urls=["grpc://10.0.0.3:31000"],
    request_timeout_secs=1800,
)
AS_JSON = json.dumps(dataclasses.asdict(MEANING), indent="\t")
WORDS = ["7", "1", "a=b", '{"a":{"b":"c"}}']


@pytest.mark.parametrize(
    "file",
    [
        EXAMPLE,
        EXAMPLE.replace("\n", "\r\n").encode("utf-8-sig"),
        EXAMPLE.encode("utf-16"),
        EXAMPLE.replace("  - ", "\t- ").replace(": ", ":\xa0"),
        "---\n" + EXAMPLE.replace("_", "-").replace("true", "Yes") + "---\n",
        EXAMPLE.replace("8000", "'8000'").replace("1800", "1.8e3") + "log_level:\nqueue_size: ~",
        EXAMPLE.replace("8000", "8e+03").replace("policy", "POLICY"),
        AS_JSON,
    ],
    ids=["doc", "windows", "utf-16", "tabs", "dashes", "unset", "exponent", "json"],
)
def test_the_documented_file_means_the_same_however_it_is_saved(read, file):
    assert read(file=file) == MEANING


def test_every_flag_means_the_same_as_a_variable_and_as_a_key(read):
    actions = {action.dest: action for action in router_parser("tokenway", "")._actions}
    for field in dataclasses.fields(RouterConfig):
        action = actions[field.name]
        words = [c for c in action.choices or () if c != action.default] or WORDS
        word = "true" if action.nargs == 0 else next(w for w in words if fits(read, action, w))
        expected = read([action.option_strings[0], word])
        assert getattr(expected, field.name) != getattr(RouterConfig(), field.name)
        for name in (flag[2:].replace("-", "_") for flag in action.option_strings):
            assert read(**{name.upper(): word}) == read(file=f"{name}: {word}") == expected


def fits(read, action, word):
    try:
        return read([action.option_strings[0], word]) != RouterConfig()
    except ConfigError:
        return False


def test_a_flag_beats_a_variable_which_beats_the_file(read):
    file = "port: 1\nhost: file\nqueue_size: 1\nworker_urls: [a]\ndp_aware: on\nstrict_outputs: on"
    variables = {"PORT": "2", "HOST": "variable", "WORKER_URLS": "b", "STRICT_OUTPUTS": "0"}
    # The flags give the defaults, and still win.
    assert read("--port 30000 --dp-aware=false", file, **variables) == RouterConfig(
        host="variable", queue_size=1, worker_urls=["b"]
    )


def test_a_variable_can_name_the_file(read, tmp_path):
    (tmp_path / "other.yaml").write_text("port: 5")
    assert read(CONFIG="other.yaml").port == 5
    assert read(file="port: 6", CONFIG="other.yaml").port == 6


@pytest.mark.parametrize("text", ["a:1,b:2", "a:1 b:2", " a:1, b:2,\n", '["a:1", "b:2"]'])
def test_a_list_in_a_variable(read, text):
    assert read(WORKER_URLS=text).worker_urls == ["a:1", "b:2"]


def test_prefill_workers_and_selectors_in_each_source(read):
    expected = RouterConfig(prefill_urls=[("a", 1), ("b", None)], selector={"x": "no", "y": "010"})
    assert read("--prefill a 1 --prefill b none --selector x=no y=010") == expected
    assert read(["--prefill", "a", "1", "--prefill=b", "--selector", "x=no y=010"]) == expected
    assert read(PREFILL="a 1, b", SELECTOR="x=no,y=010") == expected
    assert read(file="prefill: [[a, 1], b]\nselector: {x: no, y: 010}") == expected


def test_a_json_escape_gives_one_character(read):
    assert read(file=json.dumps({"model_path": "/m/🦙"})).model_path == "/m/🦙"


def test_a_file_of_comments_sets_nothing(read):
    assert read(file="# port: 1\n") == RouterConfig()


def test_what_follows_two_dashes_is_the_engines(tmp_path):
    (tmp_path / "w.yaml").write_text("engine_flags: --tp 2 --sizes 1,2")
    for line in "-- --tp 2 --sizes 1,2", "--config w.yaml":
        args = worker_parser("tokenway worker", "").read(line.split())
        assert args.engine_flags == ["--tp", "2", "--sizes", "1,2"]


def test_a_secret_keeps_its_spelling_and_loses_its_newline(read):
    assert read(file="api_key: 0123e4").api_key == "0123e4"
    assert read(API_KEY="hush\n", PORT="") == RouterConfig(api_key="hush")


def test_variables_of_services_tests_and_workers_are_passed_over(read, warnings):
    link = "tcp://10.96.0.7:30000"
    variables = {
        **dict.fromkeys(["PORT", "PORT_30000_TCP", "PROMETHEUS_PORT", "WORKER_PORT"], link),
        **dict.fromkeys(["SERVICE_HOST", "PORT_30000_TCP_ADDR", "X_SERVICE_HOST"], "10.96.0.7"),
        **dict.fromkeys(["SERVICE_PORT", "SERVICE_PORT_HTTP", "PORT_30000_TCP_PORT"], "30000"),
        "TESTS_NEED_TOOLS": "1",
        "WORKER_ENGINE": "sim",
    }
    assert read(SERVICE_DISCOVERY_PORT="9", **variables) == RouterConfig(service_discovery_port=9)
    assert warnings == []


def test_a_worker_has_its_own_variables(monkeypatch, tmp_path, warnings):
    (tmp_path / "w.yaml").write_text("engine: sim\nkv_events: no\nfault: ['fail,rate=0.5', hang]")
    for name, value in {"PORT": "1", "WORKER_HOST": "::1", "WORKER_URLS": "a"}.items():
        monkeypatch.setenv("TOKENWAY_" + name, value)
    args = worker_parser("tokenway worker", "").read(["--config", "w.yaml"])
    assert (args.engine, args.host, warnings) == ("sim", "::1", [])
    assert [(fault.kind, fault.rate) for fault in args.faults] == [("fail", 0.5), ("hang", 1)]
    assert args.port is None and args.kv_events is None


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ({"flags": "--polcy cost"}, "--polcy: no such setting; did you mean --policy?"),
        ({"flags": "--workers a"}, "--workers: no such setting; did you mean --worker-urls?"),
        ({"flags": "--port"}, "--port: needs a value"),
        ({"flags": "--port 1 2"}, "--port: takes one value, not 2"),
        ({"flags": "t.yaml"}, "a file is given with --config FILE"),
        ({"flags": "--config no.yaml"}, "--config: cannot read 'no.yaml': No such file"),
        ({"flags": ["--config", ""]}, "--config: cannot read ''"),
        ({"flags": "--selector app"}, "--selector: takes labels like app=llama, not 'app'"),
        ({"PORT": "http"}, "TOKENWAY_PORT: must be a whole number, not 'http'"),
        ({"PORT": "1.5"}, "TOKENWAY_PORT: must be a whole number, not '1.5'"),
        ({"DP_AWARE": "maybe"}, "TOKENWAY_DP_AWARE: must be true or false, not 'maybe'"),
        ({"LOG_LEVEL": "debgu"}, "not 'debgu'; did you mean debug?"),
        ({"API_KEY": ""}, "TOKENWAY_API_KEY: is empty"),
        ({"file": "api_key:\n"}, "api_key (t.yaml, line 1): is empty"),
        ({"file": "\nport: 70000"}, "port (t.yaml, line 2): must be from 0 to 65535, not 70000"),
        ({"file": "port: [1, 2]"}, "port (t.yaml, line 1): takes one value, not a list"),
        ({"file": "port: 1\nPort: 2"}, "Port (t.yaml, line 2): already set by port (t.yaml, line"),
        ({"file": "routing:\n  policy: cost"}, "routing (t.yaml, line 1): no such setting; the"),
        ({"file": "worker_urls:\n- url: a"}, "holds an item that is not plain text"),
        ({"file": "worker_urls: &a [*a]"}, "t.yaml, line 1: no setting is nested as deep"),
        ({"file": "selector:\n  app:"}, "selector (t.yaml, line 1): has no value for 'app'"),
        ({"file": "\n"}, "--config: 't.yaml' is empty"),
        ({"file": "config: other.yaml"}, "one file cannot name another"),
        ({"file": 'port = 1\nhost = "a"'}, "t.yaml, line 1: write a setting as `name: value`"),
        ({"file": "port: 1\n  host: a"}, "t.yaml, line 2: this is not YAML"),
        ({"file": b"port: 1\n# caf\xe9"}, "t.yaml, line 2: save the file as UTF-8"),
    ],
)
def test_a_mistake_names_itself_and_its_place(read, sources, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        read(**sources)


def test_an_unknown_variable_is_a_warning(read, warnings):
    assert read(APIKEY="hush") == RouterConfig()
    assert warnings == ["TOKENWAY_APIKEY: no such setting; did you mean TOKENWAY_API_KEY?"]


@pytest.mark.parametrize(
    "sources",
    [
        *({"flags": line} for line in ["--api-kye hush", "--api-kye=hush", "--api-key a hush"]),
        {"flags": ["--dp-aware", "--api-key hush"]},
        {"flags": "--api-key --hush"},
        {"flags": "hush"},
        *({"file": f"api_key: {text}"} for text in ["*hush", "!hush", "&hush", "'hush", "[hush]"]),
        *({"file": text} for text in ["api_key=hush", "{api_key:hush}", "api_key: @hush"]),
        {"file": "port: 1\napi_key:hush\nhost: a"},
        {"file": "port: 1\n  api_key hush"},
        {"file": "policy: cost\nlog_level: info\n  api_key:hush"},
    ],
)
def test_no_mistake_shows_a_secret(read, sources):
    with pytest.raises(ConfigError) as raised:
        read(**sources)
    assert "hush" not in str(raised.value)
