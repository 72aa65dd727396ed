"""A chat agent in a session, whose model says what the test tells it to."""

from base64 import b64decode
from itertools import groupby
from operator import itemgetter

import numpy as np

from tests.pipeline.dialects.chat.support import TAGGED_CALL, TOOLS
from tests.support.clusters import control

END = "<|im_end|>"
CALLING = f"<think>the cat</think>{TAGGED_CALL}{END}"
ANSWERING = f"<think>the dog</think>Hello{END}"
QUESTION = {"role": "user", "content": "one"}


def user(text):
    return {"role": "user", "content": text}


def result(reply, text="snow", index=0):
    return {"role": "tool", "tool_call_id": reply["tool_calls"][index]["id"], "content": text}


def rows_of(trajectory, name="routed_experts"):
    rows = np.frombuffer(b64decode(trajectory[name]), "<i4")
    return rows.reshape(trajectory[f"{name}_shape"])


class Agent:
    def __init__(self, cluster, session_id):
        self.cluster, self.path = cluster, f"/sessions/{session_id}"

    @classmethod
    async def open(cls, cluster, **options):
        return cls(cluster, (await cluster.whole("/sessions", options))["session_id"])

    @property
    def tokenizer(self):
        [pool] = self.cluster.router.registry.pools.values()
        return pool.model.tokenizer

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def text(self, ids):
        return self.tokenizer.decode(ids, skip_special_tokens=False)

    def saying(self, text):
        return control(script=self.ids(text) if isinstance(text, str) else text, continues=True)

    async def post(self, messages, text=ANSWERING, **fields):
        body = {"messages": messages, "tools": TOOLS, **self.saying(text), **fields}
        return await self.cluster.post(f"{self.path}/v1/chat/completions", body)

    async def ask(self, messages, text=ANSWERING, **fields):
        answer = await self.post(messages, text, **fields)
        assert answer.status == 200, answer.text
        return answer.json["choices"][0]["message"]

    async def trajectories(self):
        answer = await self.cluster.get(f"{self.path}/trajectories")
        assert answer.status == 200, answer.text
        return answer.json["trajectories"]

    async def reasons(self):
        return [one["root"]["reason"] for one in await self.trajectories()]

    def shown(self, trajectory):
        """Its text, with what has mask 1 in «guillemets»."""
        pairs = zip(trajectory["loss_mask"], trajectory["tokens"], strict=True)
        runs = [(mask, [token for _, token in run]) for mask, run in groupby(pairs, itemgetter(0))]
        return "".join(f"«{self.text(ids)}»" if mask else self.text(ids) for mask, ids in runs)
