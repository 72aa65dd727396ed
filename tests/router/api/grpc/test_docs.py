"""The examples of docs/grpc.md, run as they are written."""

import asyncio
import json
import sys

from tests.support.clusters import CHAT, HELLO
from tests.support.docs import example
from tests.support.tools import program


async def run(cluster, *command):
    command = [part.replace("localhost:30001", cluster.target) for part in command]
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    output, _ = await process.communicate()
    assert process.returncode == 0
    return output.decode()


async def test_grpcurl_lists_the_service_and_streams_a_chat(open_door):
    grpcurl, cluster = program("grpcurl"), await open_door()
    listing = example("grpc.md", "30001 list").removeprefix("grpcurl ")
    chatting = example("grpc.md", "ChatStream").removeprefix("grpcurl ")
    services = await run(cluster, "sh", "-c", f"'{grpcurl}' {listing}")
    assert {"tokenway.v1.Inference", "grpc.health.v1.Health"} <= set(services.split())
    output = await run(cluster, "sh", "-c", f"'{grpcurl}' {chatting}")
    chunks = json.loads("[" + output.replace("}\n{", "},{") + "]")
    expected = await cluster.whole(CHAT, {"messages": HELLO, "max_tokens": 8, "temperature": 0})
    text = "".join(chunk["choice"].get("text", "") for chunk in chunks)
    assert (text, len(chunks) > 2) == (expected["choices"][0]["message"]["content"], True)


async def test_the_python_client(open_door):
    code = example("grpc.md", "import grpc")
    output = await run(await open_door(), sys.executable, "-c", code)
    assert output == "4 4 (6, 4, 2)\n"
