"""One run of an SDK's agent, in the agents' own environment: sdk_loops.py SDK MODE URL

In the mode `stored`, the SDK sends only what is new, with `previous_response_id`.
"""

import asyncio
import sys

from openai import AsyncOpenAI, DefaultAsyncHttpxClient
from pydantic import BaseModel

INSTRUCTIONS = "You do sums with the tool, one at a time, and then report the last product."
TASK = "Multiply 1111 by each number from 1 to 9."


class Report(BaseModel):
    last: int


def multiply(a: int, b: int) -> str:
    """Multiplies two whole numbers."""
    return f"The product is {a * b}"


async def agents_sdk(client, mode):
    import agents

    agents.set_tracing_disabled(True)
    agent = agents.Agent(
        name="sums",
        instructions=INSTRUCTIONS,
        model=agents.OpenAIResponsesModel("tiny", client),
        tools=[agents.function_tool(multiply)],
        output_type=Report,
    )
    if mode == "streamed":
        result = agents.Runner.run_streamed(agent, TASK, max_turns=12)
        async for _ in result.stream_events():
            pass
    else:
        chained = mode == "stored"
        result = await agents.Runner.run(
            agent, TASK, max_turns=12, auto_previous_response_id=chained
        )
    return result.final_output


async def pydantic_ai(client, mode):
    from pydantic_ai import Agent, NativeOutput
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    agent = Agent(
        OpenAIResponsesModel("tiny", provider=OpenAIProvider(openai_client=client)),
        instructions=INSTRUCTIONS,
        system_prompt="Be brief.",
        tools=[multiply],
        output_type=NativeOutput(Report),
        model_settings={"openai_previous_response_id": "auto"} if mode == "stored" else None,
    )
    if mode == "streamed":
        async with agent.run_stream(TASK) as result:
            return await result.get_output()
    return (await agent.run(TASK)).output


async def main(name, mode, url):
    chained = []

    async def note(request):
        chained.append(b'"previous_response_id":"' in request.content)

    http = DefaultAsyncHttpxClient(event_hooks={"request": [note]})
    async with AsyncOpenAI(
        base_url=url, api_key="unused", max_retries=0, http_client=http
    ) as client:
        print(await {"agents-sdk": agents_sdk, "pydantic-ai": pydantic_ai}[name](client, mode))
    assert set(chained[1:]) == {mode == "stored"}, f"previous_response_id was sent so: {chained}"


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
