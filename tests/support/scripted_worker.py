"""An HTTP worker that answers with exactly the bytes that a test gives it."""

import asyncio
import json
from contextlib import asynccontextmanager

from aiohttp import web

from tokenway.api.http.listening import listen


class ScriptedWorker:
    def __init__(self):
        self.url = None
        self.bodies = []
        self.headers = []
        self.status = 200
        self.content_type = "application/json"
        # From the request's JSON to the reply's chunks. None drops the connection.
        self.script = lambda body: [b"{}"]

    async def handle(self, request):
        if request.method == "GET" or request.path == "/abort_request":
            return web.json_response({})
        self.bodies.append(await request.read())
        self.headers.append(request.headers)
        headers = {"Content-Type": self.content_type, "X-From-Worker": "yes"}
        response = web.StreamResponse(status=self.status, headers=headers)
        await response.prepare(request)
        for chunk in self.script(json.loads(self.bodies[-1])):
            if chunk is None:
                request.transport.close()
                break
            await response.write(chunk)
            await asyncio.sleep(0)
            await asyncio.sleep(0)
        return response


@asynccontextmanager
async def scripted_worker():
    worker = ScriptedWorker()
    app = web.Application(client_max_size=2**28)
    app.router.add_route("*", "/{path:.*}", worker.handle)
    async with listen(app, "127.0.0.1", 0, "port") as listener:
        worker.url = listener.url
        yield worker
