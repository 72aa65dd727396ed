"""Runs Miles's `agentic_tool_call.generate` on its own session server, and then on the router.

A simulator says what each episode's script tells it to. Miles's server builds its own prompts, and
sends their ids to the router's plain chat route, which stands in for SGLang's parsers. The router's
sessions get Qwen3's template as it is, and Miles its own patched copy.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lib.harness.processes import BenchmarkError, Process, run_or_exit
from lib.harness.servers import MODEL_NAME, find_tokenway, start_router, start_simulator
from lib.miles_check.setup import Miles, write_model
from tokenway.fleet.hub import DEFAULT_MODEL, locate
from tokenway_pipeline.model.files import read_config
from tokenway_pipeline.model.tokenizer import Tokenizer

Json = dict[str, Any]

# What Miles's server sets by itself, under --use-rollout-routing-replay.
_DEFAULTS = {"sampling_params": {"no_stop_trim": False}, "return_routed_experts": True}
_FIELDS = (
    *("tokens", "loss_mask", "response", "response_length", "rollout_log_probs", "status"),
    *("rollout_routed_experts", "weight_versions", "prefix_cache_info", "reward"),
)
_PROMPT = [
    {"role": "system", "content": "You plan trips."},
    {"role": "user", "content": "Is it warmer in Tromsø or in 東京?"},
]
_CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_TOOL = {"name": "forecast", "description": "Today's weather.", "parameters": _CITY}
# Miles adds this key to each tool. In every episode but one, the agent sends it too.
_ADDED_KEY = {"defer_loading": None}
_PLAIN_TOOLS = "tools without defer_loading"


def _episodes(tokenizer: Tokenizer) -> Iterator[tuple[str, list[Json], Json]]:
    """Each one's name, the agent's steps, and Miles's arguments."""

    def step(hears: str, says: str, back: int = 0, **fields: object) -> Json:
        # In two halves, so that encoding the reply's text again would give other ids.
        halves = (f"<think>\nLet me s|ee.\n</think>\n\n{says}").split("|")
        ids = [i for half in halves for i in tokenizer.encode(half, add_special_tokens=False)]
        fields["custom_params"] = {"simulator": {"script": ids}}
        return {"hears": hears, "back": back, "fields": fields}

    def call(city: str) -> str:
        return (
            f'<tool_call>\n{{"name": "forecast", "arguments": {{"city":"{city}"}}}}\n</tool_call>'
        )

    first = step("", call("Tromsø"))
    second = step("-3 °C", f"Two more.\n{call('東京')}\n{call('Oslo')}")
    answer, last = step("9 °C", "東京 is warmer."), step("And tomorrow?", "I cannot tell.")
    whole = [first, second, answer, last]
    yield "calls, then a second question", whole, {}
    yield _PLAIN_TOOLS, whole, {}
    yield "a retry in the middle", [first, second, second | {"back": 1}, answer], {}
    yield "a retry at the end", [first, second, answer, step("9 °C", "Not Tromsø.", back=1)], {}
    cut_off = step("-3 °C", "It is cold in the north at this time of the year.", max_tokens=14)
    yield "a reply that hits length", [first, cut_off], {}
    yield "a turn after length", [first, cut_off, last], {"use_session_server": "v1"}
    for most in 10, 270, 310, 340:
        yield f"max_seq_len {most}", whole, {"max_seq_len": most}
    yield "no turn", [], {}
    branch = [first, second, answer, step("-4 °C", "Colder.", back=2), last]
    yield "two branches", branch, {"use_session_server": "v2"}


def _without_added_key(samples: list[Json], tokenizer: Tokenizer) -> Iterator[Json]:
    """Leaves out what the simulator derives from the whole prompt."""
    for sample in samples:
        start = len(sample["tokens"]) - sample["response_length"]
        prompt = tokenizer.decode(sample["tokens"][:start], skip_special_tokens=False)
        prompt = prompt.replace(f", {json.dumps(_ADDED_KEY)[1:-1]}", "")
        derived = dict.fromkeys(
            ["rollout_log_probs", "rollout_routed_experts", "prefix_cache_info"]
        )
        yield sample | derived | {"tokens": [prompt, *sample["tokens"][start:]]}


def _differences(theirs: list[Json], ours: list[Json]) -> Iterator[str]:
    if len(theirs) != len(ours):
        yield f"Miles has {len(theirs)} samples, and the router {len(ours)}"
    for pair in zip(theirs, ours, strict=False):
        for sample in pair:
            if refusal := sample["metadata"].get("refused"):
                yield f"the agent was refused: {refusal}"
        values = {field: [sample[field] for sample in pair] for field in _FIELDS}
        values["the agent's last reply"] = [sample["metadata"].get("answer") for sample in pair]
        for field, (expected, found) in values.items():
            if expected != found:
                texts = [repr(expected), repr(found)]
                places = (at for at, (a, b) in enumerate(zip(*texts, strict=False)) if a != b)
                start = max(0, next(places, min(map(len, texts))) - 20)
                shown = (text[start : start + 80] for text in texts)
                yield "{}: Miles has …{}…, and the router …{}…".format(field, *shown)


async def _check(args: argparse.Namespace, scratch: Path) -> int:
    miles = Miles(args.checkout, args.environment)
    model = write_model(scratch / "model", locate(args.model_path), args.chat_template)
    layers = read_config(model)["num_hidden_layers"]
    tokenizer, titles, plan = Tokenizer.load(model), [], []
    for name, steps, own in _episodes(tokenizer):
        tools: list[Json] = [{"type": "function", "function": _TOOL}]
        tools[0] |= {} if name == _PLAIN_TOOLS else _ADDED_KEY
        metadata = {"steps": steps, "tools": tools, "model": MODEL_NAME}
        for version in [own["use_session_server"]] if "use_session_server" in own else ["v1", "v2"]:
            titles.append(f"{version}: {name}")
            arguments = own | {"use_session_server": version, "num_layers": layers}
            plan.append({"prompt": _PROMPT, "metadata": metadata, "arguments": arguments})
    files = scratch / "plan.json", scratch / "results.json"
    files[0].write_text(json.dumps(plan))

    flags = ["--session-defaults", json.dumps(_DEFAULTS), "--worker-urls"]
    async with (
        start_simulator(model, ["--num-layers", str(layers)]) as simulator,
        start_router(find_tokenway(), model, [*flags, simulator.url]) as router,
    ):
        with Process("Miles", miles.command("play", model, router.url, *files)) as process:

            async def has_exited() -> bool:
                return process.exit_status is not None

            await process.wait_until(has_exited, 600)
            if process.exit_status:
                raise BenchmarkError(f"Miles exited with status {process.exit_status}")

    failed = False
    print(f"{'episode':<36}samples  tokens  mask 1  status")
    for title, episode, (theirs, ours) in zip(
        titles, plan, json.loads(files[1].read_text()), strict=True
    ):
        tokens = sum(len(sample["tokens"]) for sample in ours)
        masked = sum(sum(sample["loss_mask"] or ()) for sample in ours)
        print(f"{title:<36}{len(ours):>7}{tokens:>8}{masked:>8}  {ours[0]['status']}")
        if title.endswith(_PLAIN_TOOLS):
            theirs, ours = ([*_without_added_key(each, tokenizer)] for each in (theirs, ours))
        faults = list(_differences(theirs, ours))
        # `generate` swallows an agent's failure, and two empty samples would be equal.
        if not masked and episode["metadata"]["steps"] and "max_seq_len" not in title:
            faults.append("no turn was recorded")
        for fault in faults:
            failed = True
            print(f"  FAILED: {fault}")
    return int(failed)


def main() -> int:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser("check_miles", description=__doc__, formatter_class=layout)
    add = parser.add_argument
    add("checkout", type=Path, help="of Miles")
    add("environment", type=Path, help="a virtual one with Miles's packages; PYTHONPATH adds more")
    add("chat_template", type=Path, help="Qwen3's")
    add("--model-path", default=DEFAULT_MODEL, help="for its tokenizer (default: %(default)s)")
    args = parser.parse_args()
    with TemporaryDirectory() as scratch:
        return run_or_exit("check_miles", _check(args, Path(scratch)))
