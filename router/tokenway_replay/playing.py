"""Sends a trace's requests at their times, on whichever clock the event loop keeps."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from tqdm import tqdm

from tokenway_replay.results import Outcome, Result
from tokenway_replay.trace import Record


class RequestFailedError(Exception):
    """It is counted, and the replay goes on."""


async def play(
    name: str, trace: Sequence[Record], rate: float, send: Callable[[Record], Awaitable[Outcome]]
) -> Result:
    result, loop = Result(name), asyncio.get_running_loop()

    async def send_one(record: Record) -> None:
        try:
            result.outcomes.append(await send(record))
        except RequestFailedError as error:
            result.errors.append(str(error))
        progress.update()

    # `disable=None` shows the bar only on a terminal.
    with tqdm(desc=name, total=len(trace), unit="request", leave=False, disable=None) as progress:
        async with asyncio.TaskGroup() as group:
            began = loop.time()
            for record in trace:
                due = began + (record.timestamp - trace[0].timestamp) / 1000 / rate
                await asyncio.sleep(due - loop.time())
                group.create_task(send_one(record))
    return result
