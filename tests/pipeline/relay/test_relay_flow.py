import asyncio

from tests.support.scripted_worker import scripted_worker

EVENT = b'data: {"text": "%b"}\n\n'
DONE = b"data: [DONE]\n\n"
BODY = {"text": "a", "stream": True}


async def test_a_slow_reader_holds_its_worker_back(start):
    event, count, written = EVENT % (b"x" * 2**16), 1000, []

    def events(_):
        for number in range(count):
            written.append(number)
            yield event
        yield DONE

    cluster = await start(count=0)
    async with scripted_worker() as worker:
        await cluster.whole("/workers", {"url": worker.url})
        worker.content_type, worker.script = "text/event-stream", events
        async with cluster.session.post(cluster.url + "/generate", json=BODY) as response:
            seen = -1
            while seen != len(written):
                seen = len(written)
                await asyncio.sleep(0.1)
            assert seen < count / 2
            assert await response.read() == event * count + DONE


async def test_a_connection_whose_reply_ended_while_held_back_serves_the_next(start):
    cluster = await start(count=0)
    async with scripted_worker() as worker:
        await cluster.whole("/workers", {"url": worker.url})
        worker.content_type = "text/event-stream"
        worker.script = lambda _: [EVENT % (b"x" * 2**24) + DONE]
        for _ in range(3):
            assert (await cluster.post("/generate", BODY)).text.endswith(DONE.decode())
        assert len(worker.bodies) == 3
