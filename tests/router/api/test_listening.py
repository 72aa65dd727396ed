import asyncio
import socket
from contextlib import ExitStack
from urllib.parse import urlsplit

from aiohttp import web

from tokenway.aiohttp_internals import open_connections
from tokenway.api.http.listening import listen


async def test_waiting_connections_are_all_accepted_within_a_few_turns_of_the_loop():
    async with listen(web.Application(), "127.0.0.1", 0, "--port") as listener:
        with ExitStack() as stack:
            address = "127.0.0.1", urlsplit(listener.url).port
            clients = [stack.enter_context(socket.create_connection(address)) for _ in range(200)]
            for _ in range(10):
                await asyncio.sleep(0)
            assert len(open_connections(listener.runner)) == len(clients)
            for client in clients[0], clients[-1]:
                client.sendall(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n")
                assert (await asyncio.to_thread(client.recv, 12)) == b"HTTP/1.1 404"
