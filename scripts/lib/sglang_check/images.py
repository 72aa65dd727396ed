"""Sends images and cache keys to a tiny vision model: directly, then through the router."""

import io
import json
import struct
import subprocess
import zlib
from base64 import b64encode
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np

from lib.harness.processes import BenchmarkError
from lib.sglang_check.cases import CHAT, MODEL_NAME
from lib.sglang_check.servers import Setup, Way, serving
from tokenway.fleet.hub import DEFAULT_MODEL, locate

Json = dict[str, Any]

_FLAGS = ("--enable-cache-report",)
_LOGPROB_TOLERANCE = 1e-3
_LONGER_THAN_GRPC_DEFAULT = 6 << 20


def _image(seed: int, width: int = 84, height: int = 56, padding: int = 0) -> Json:
    """A PNG of noise. A decoder skips the padding after its end."""
    rows = np.random.default_rng(seed).integers(0, 256, (height, 1 + 3 * width), np.uint8)
    rows[:, 0] = 0  # Each row opens with its filter.
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    png = b"\x89PNG\r\n\x1a\n"
    for chunk in header, b"IDAT" + zlib.compress(rows.tobytes()), b"IEND":
        png += (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
    data = b64encode(png + bytes(padding)).decode()
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}


def _user(*parts: str | Json) -> Json:
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return {"role": "user", "content": content}


def write_tiny_vision(python: Path, folder: Path) -> Path:
    """`python` is an engine's, since it takes transformers."""
    writer = Path(__file__).with_name("tiny_vision.py")
    subprocess.run([python, "-P", writer, locate(DEFAULT_MODEL), folder], check=True)
    return folder


def image_cases() -> Iterator[tuple[str, Json]]:
    one = [_user("What is this?", _image(1))]
    yield "one", {"messages": one}
    yield "one again", {"messages": one}
    yield "another", {"messages": [_user("What is this?", _image(2))]}
    for name, seeds in ("two", (3, 4)), ("two swapped", (4, 3)):
        yield name, {"messages": [_user(_image(seeds[0]), "and", _image(seeds[1], 112, 140))]}
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    result = _user(_image(5)) | {"role": "tool", "tool_call_id": "a"}
    calling = {"role": "assistant", "content": "", "tool_calls": [call]}
    yield "in a tool result", {"messages": [_user("Look."), calling, result]}
    yield "large", {"messages": [_user(_image(6, padding=_LONGER_THAN_GRPC_DEFAULT))]}


def _cases() -> Iterator[tuple[str, Json]]:
    """In order, since each finds what the earlier ones left in the cache."""
    yield from image_cases()
    one = [_user("What is this?", _image(1))]
    for field in "cache_salt", "extra_key":
        yield field, {"messages": one, field: f"first {field}"}
        yield f"{field} again", {"messages": one, field: f"first {field}"}
        yield f"another {field}", {"messages": one, field: f"second {field}"}
    broken = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    yield "error/no image", {"messages": [_user(broken)]}
    yield "error/too long", {"messages": [_user(" a" * 1900, _image(7, 560, 560))]}


async def _ask(session: aiohttp.ClientSession, url: str, fields: Json) -> Json:
    body = {"model": MODEL_NAME, "temperature": 0, "max_tokens": 8, "logprobs": True}
    data = io.BytesIO(json.dumps(body | {"return_meta_info": True} | fields).encode())
    headers = {"Content-Type": "application/json"}
    async with session.post(url + CHAT, data=data, headers=headers) as response:
        if not response.ok:
            return {"status": response.status, "error": await response.text()}
        reply = await response.json()
    meta = reply["choices"][0]["meta_info"]
    values, ids, _ = zip(*meta["output_token_logprobs"], strict=True)
    counts = {"prompt_tokens": reply["usage"]["prompt_tokens"], "cached": meta["cached_tokens"]}
    return {"status": 200, "ids": ids, **counts, "logprobs": values}


def _agree(engine: Json, router: Json) -> bool:
    if any(engine.get(k) != router.get(k) for k in ("status", "ids", "prompt_tokens", "cached")):
        return False
    values = engine.get("logprobs", ()), router.get("logprobs", ())
    return np.allclose(*values, rtol=0, atol=_LOGPROB_TOLERANCE)


def _check_soundness(answers: dict[str, Json]) -> None:
    for name, answer in answers.items():
        if (answer["status"] == 200) == name.startswith("error/"):
            raise BenchmarkError(f"images, {name} does not test what it should: {answer!r:.300}")
    for first, second in ("one", "another"), ("two", "two swapped"):
        if answers[first]["ids"] == answers[second]["ids"]:
            raise BenchmarkError(f"the model says the same for {first!r} and {second!r}")
    for field in "cache_salt", "extra_key":
        if answers[field]["cached"] or not answers[f"{field} again"]["cached"]:
            raise BenchmarkError(f"{field} has no effect on the engine's own server")


async def check_images(
    session: aiohttp.ClientSession, setup: Setup, ways: Sequence[Way], *, pair: bool
) -> int:
    """Counts the cases whose status, ids, logprobs or token counts differ."""
    model = write_tiny_vision(setup.python, setup.model.with_name("vision"))
    setup, cases = replace(setup, model=model, has_experts=False), dict(_cases())
    async with serving(session, setup, "http", _FLAGS) as urls:
        expected = {name: await _ask(session, urls.engine, case) for name, case in cases.items()}
        _check_soundness(expected)
    failures = 0
    for way in (way for way in ways if way != "http"):  # An HTTP worker gets the body as it is.
        async with serving(session, setup, way, _FLAGS, pair=pair) as urls:
            answers = {name: await _ask(session, urls.router, case) for name, case in cases.items()}
        run = f"{way}-pair" if pair else way
        if way == "grpc":  # The stock servicer would ignore the image.
            wrong = [n for n, a in answers.items() if "unsupported_param" not in a.get("error", "")]
        else:
            wrong = [name for name in cases if not _agree(expected[name], answers[name])]
        for name in wrong:
            print(f"{run}, images, {name}\n  engine: {expected[name]}\n  router: {answers[name]}")
        outcome = "are refused by name" if way == "grpc" else "agree"
        print(
            f"{run}, images: {len(cases) - len(wrong)} of {len(cases)} cases {outcome}", flush=True
        )
        failures += len(wrong)
    return failures
