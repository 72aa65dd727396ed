"""aiohttp's client, with shorthands for SGLang's routes."""

import base64
import json

import aiohttp
import numpy as np

from tests.worker.client import PROMPT


def generate_body(params=None, /, **fields):
    prompt = {} if "text" in fields else {"input_ids": PROMPT}
    return prompt | {"sampling_params": {"max_new_tokens": 6} | (params or {})} | fields


def steer(**controls):
    return {"custom_params": {"simulator": controls}}


def unpack(text, dtype="int32"):
    return np.frombuffer(base64.b64decode(text), dtype).tolist()


class HttpClient:
    def __init__(self, url):
        self.session = aiohttp.ClientSession(url)

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.session.close()

    async def get(self, path):
        async with self.session.get(path, raise_for_status=True) as response:
            return await response.json()

    async def post(self, path, body=None, status=200):
        """The reply's JSON, a stream's events, or else its text."""
        async with self.session.post(path, json=body) as response:
            text = await response.text()
        assert response.status == status, text
        if response.content_type == "text/event-stream":
            events = [event.removeprefix("data: ") for event in text.split("\n\n")[:-1]]
            return [event if event == "[DONE]" else json.loads(event) for event in events]
        return json.loads(text) if response.content_type == "application/json" else text

    async def generate(self, params=None, /, *, status=200, **fields):
        return await self.post("/generate", generate_body(params, **fields), status)

    async def stream(self, params=None, /, **fields):
        *events, done = await self.generate(params, stream=True, **fields)
        assert done == "[DONE]"
        return events
