"""Seeded episodes of careless agents, on each API and on templates that end turns in every way.

CHAT_TEMPLATES names a folder whose *.jinja files are used too, and EPISODES how many each gets.
"""

import json
import os
import random
import re
from base64 import b64decode
from collections import Counter
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np
import pytest

from tests.pipeline.sessions.agents import APIS, calls_in, reply
from tests.pipeline.sessions.templates import TEMPLATES, Actor, write_model
from tests.support.clusters import control
from tokenway_pipeline.model.formats.learning.probes import KEYS, NAMES

SOURCES = dict(TEMPLATES)
if folder := os.environ.get("CHAT_TEMPLATES"):
    SOURCES |= {path.stem: path.read_text() for path in sorted(Path(folder).glob("*.jinja"))}
EPISODES = int(os.environ.get("EPISODES", "6"))
SCHEMA = {"type": "object", "properties": {key: {"type": "string"} for key in KEYS}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool", "parameters": SCHEMA}}
    for name in NAMES
]
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}


def letters(text):
    return "".join(text.split())


class Episode:
    """An agent, and what it knows of each turn from outside the router."""

    def __init__(self, cluster, actor, session_id, seed, keeps_reasoning):
        self.cluster, self.actor, self.chance = cluster, actor, random.Random(seed)
        self.path, self.api = f"/sessions/{session_id}", APIS[seed % len(APIS)]
        self.tools, self.numbers = TOOLS, count(100)
        self.sampled = []  # each turn's prompt as the worker got it, and its output
        self.keeps_reasoning = keeps_reasoning
        self.reasons = Counter()

    def words(self):
        return f"probe {next(self.numbers)} the red cat é"

    def say(self, role, **more):
        return {"role": role, "content": self.words(), **more}

    async def run(self):
        chance = self.chance
        opening = [self.say("system")] * chance.randint(0, 1)
        # The messages, the number of the turn that they continue, and why else they would not.
        messages, parent, reason, forks = [*opening, self.say("user")], None, "first", []
        for _ in range(8):
            said = await self.turn(messages, parent, reason)
            number = len(self.sampled) - 1
            if chance.random() < 0.2:
                again = await self.turn(messages, parent, "retry" if reason else None)
                # Replies that were cut off can be alike, and then the later one counts.
                if chance.random() < 0.5 or not said["content"] or self.was_cut:
                    said, number = again, number + 1
            before, parent, reason = [*messages, self.echo(said)], number, None
            forks.append((before, parent))
            match chance.choice(["branch", "compact", "edit", "tools", *["go on"] * 12]):
                case "branch":
                    before, parent = chance.choice(forks)
                case "compact":
                    before, reason, forks = opening, "new_conversation", []
                case "edit":
                    edited = before[-1] | {"content": self.words()}
                    before, reason, forks = [*before[:-1], edited], "reply_changed", []
                case "tools":
                    self.tools, reason, forks = self.tools[::-1], "tools_changed", []
            messages = before + self.follow(before[-1] if before else {})

    def follow(self, last):
        new = [self.say("tool", tool_call_id=call_id) for call_id, *_ in calls_in(last)]
        if not new or self.chance.random() < 0.15:
            new.append(self.say("user"))
        if last.get("role") == "assistant" and not calls_in(last) and self.chance.random() < 0.15:
            new.insert(0, self.say("system"))
        return new

    def echo(self, said):
        chance, calls = self.chance, []
        for call_id, name, arguments in calls_in(said):
            with suppress(ValueError):
                pairs = list(json.loads(arguments).items())[:: chance.choice([1, -1])]
                arguments = json.dumps(dict(pairs), indent=chance.choice([None, 1]))
            calls.append((call_id, name, arguments))
        thought = chance.choice([said["reasoning_content"], None])
        echo = reply(said["content"] or chance.choice(["", None]), thought, calls)
        return echo | chance.choice([{}, {"refusal": None, "annotations": []}])

    def script(self):
        chance, actor = self.chance, self.actor
        calls = [
            (chance.choice(NAMES), {key: self.words() for key in KEYS})
            for _ in range(chance.choice([0, 0, 1, 1, 2]))
        ]
        text = actor.text(calls, self.words(), "" if calls else self.words())
        text = text.replace("probe000", f"id{next(self.numbers):06}").replace('": "', '":"')
        has_wrong_stop = chance.random() < 0.2
        return actor.misspell(text, chance) + actor.encode(
            actor.stops[bool(calls) != has_wrong_stop]
        )

    async def turn(self, messages, parent, reason):
        script, chance = self.script(), self.chance
        most = chance.randint(16, max(16, len(script))) if chance.random() < 0.2 else 4096
        self.was_cut = most < len(script)
        controls = control(script=script, chunk_sizes=[1, 70])
        fields = {"stream": chance.random() < 0.5, **THINKING, **controls}
        said = await self.api(self.cluster, f"{self.path}/v1", messages, self.tools, most, **fields)
        prompt = list(self.cluster.worker.requests[-1].tokenized.input_ids)
        self.sampled.append((prompt, script[:most]))

        turns = (await self.cluster.get(self.path)).json["turns"]
        assert len(turns) == len(self.sampled)
        root = turns[-1]["root"] and turns[-1]["root"]["reason"]
        self.reasons[root or f"continued with {messages[-1]['role']}"] += 1
        if not self.keeps_reasoning:
            assert letters(self.actor.decode(prompt)) == letters(await self.served(messages))
        if reason:
            assert root == reason
        elif root:
            assert root in ("rewritten", "no_bridge", "retry"), turns[-1]["root"]
            await self.check_excuse(root, messages, parent)
        else:
            assert turns[-1]["parent"] == turns[parent]["id"]
            await self.check_bridge(messages, prompt, parent)
        return said

    async def served(self, messages):
        """The prompt outside a session."""
        body = {"messages": messages, "tools": self.tools, **THINKING}
        return self.actor.decode((await self.cluster.whole("/v1/tokenize", body))["tokens"])

    def split(self, messages):
        at = max(i for i, message in enumerate(messages) if message["role"] == "assistant")
        return messages[:at], messages[at], messages[at + 1 :]

    async def check_bridge(self, messages, prompt, parent):
        """From the token that closes the sampled turn on, the prompt is as in serving."""
        (before, output), actor = self.sampled[parent], self.actor
        has_stopped = actor.decode(output[-1:]) in actor.stops
        own = before + output[: -1 if has_stopped else None]
        assert prompt[: len(own)] == own
        bridge, served = actor.decode(prompt[len(own) :]), await self.served(messages)
        _, echo, new = self.split(messages)
        # A model that writes its own ids for its calls sees those in the results.
        for own_id, call in zip(
            re.findall(r"id\d{7}", actor.decode(output)), calls_in(echo), strict=False
        ):
            served = served.replace(call[0], own_id)
        assert all(message["content"][:12] in bridge for message in new)
        if not (echo["content"] or calls_in(echo)):  # One template never closes an empty reply.
            assert served.endswith(bridge.split(actor.stops[0], 1)[-1])
        # Another shows the text beside a call after the call's result.
        elif not (echo["content"] and calls_in(echo) and "<|tool_response>" in actor.stops):
            assert served.endswith(bridge)
            if has_stopped:
                ending = actor.decode(own[-40:]).rstrip()
                assert served.removesuffix(bridge).rstrip()[-1] == ending[-1]

    async def check_excuse(self, root, messages, parent):
        """A root that the agent did not cause must be the template's doing."""
        if root == "retry" or not self.keeps_reasoning:
            return
        before, echo, _ = self.split(messages)
        if root == "no_bridge":
            assert calls_in(echo)
            assert self.actor.decode(self.sampled[parent][1][-1:]) not in self.actor.stops
            return
        last_user = next(m["content"] for m in before[::-1] if m["role"] == "user")[:12]
        starts = [(await self.served(chat)).partition(last_user)[0] for chat in (before, messages)]
        assert starts[0] != starts[1] or len(calls_in(echo)) > 1

    async def check_record(self):
        trajectories = (await self.cluster.get(f"{self.path}/trajectories")).json["trajectories"]
        ids = [turn["id"] for turn in (await self.cluster.get(self.path)).json["turns"]]
        trained = Counter()
        for one in trajectories:
            tokens, masked = one["tokens"], []
            assert len(tokens) == len(one["loss_mask"]) == len(one["logprobs"])
            assert [value is not None for value in one["logprobs"]] == one["loss_mask"]
            for turn in one["turns"]:
                prompt, output = self.sampled[ids.index(turn["id"])]
                start, end = turn["start"], turn["end"]
                assert tokens[:start] == prompt
                assert tokens[start:end] in (output, output[:-1])
                own = [at for at in range(start, end) if one["loss_mask"][at]]
                trained.update((turn["id"], at - start) for at in own)
                masked += own
            assert len(masked) == sum(one["loss_mask"])
            spans = [(span["start"], span["end"]) for span in one["weight_versions"]]
            assert spans == [(turn["start"], turn["end"]) for turn in one["turns"]]
            rows = np.frombuffer(b64decode(one["routed_experts"]), "<i4")
            expected = self.cluster.worker.expected_rows("routed_experts", tokens)[:-1]
            assert np.array_equal(rows.reshape(one["routed_experts_shape"]), expected)
        assert set(trained.values()) == {1}
        for turn_id, (_, output) in zip(ids, self.sampled, strict=True):
            assert all((turn_id, at) in trained for at in range(len(output) - 1))


@pytest.mark.parametrize("name", SOURCES)
async def test_each_masked_token_follows_exactly_what_the_worker_saw(start, tmp_path, name):
    cluster = await start(model=write_model(tmp_path, SOURCES[name]))
    [pool] = cluster.router.registry.pools.values()
    actor, reasons = Actor(pool.model), Counter()
    for seed in range(EPISODES):
        options = {"return_routed_experts": True, "keep_reasoning": seed % 6 != 3}
        created = await cluster.whole("/sessions", options)
        episode = Episode(cluster, actor, created["session_id"], seed, options["keep_reasoning"])
        await episode.run()
        await episode.check_record()
        reasons += episode.reasons
    print(name, dict(reasons))
    assert reasons.pop("continued with tool") >= EPISODES
    assert reasons.pop("continued with user", 0) + reasons["rewritten"] >= EPISODES
    for reason in reasons:
        assert (
            await cluster.metric("tokenway_session_roots_total", reason=reason) == reasons[reason]
        )
