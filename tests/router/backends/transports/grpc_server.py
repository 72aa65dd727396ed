"""A real grpcio server with methods that misbehave to order. Run it to get one to kill."""

import asyncio
import json

import grpc


class GrpcServer:
    def __init__(self, address="127.0.0.1:0", options=(), credentials=None):
        self.holding = 0
        self.flooded_bytes = 0
        self.release = asyncio.Event()
        self.peers = set()
        streaming = [self.Echo, self.Sizes, self.Fail, self.Hold, self.Flood, self.Metadata]
        streaming.append(self.Queue)
        handlers = {m.__name__: grpc.unary_stream_rpc_method_handler(m) for m in streaming}
        handlers["Unary"] = grpc.unary_unary_rpc_method_handler(self.Unary)
        self._server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler("test.Service", handlers)],
            options=[("grpc.max_receive_message_length", -1), *options],
        )
        if credentials:
            self.port = self._server.add_secure_port(address, credentials)
        else:
            self.port = self._server.add_insecure_port(address)

    async def start(self):
        await self._server.start()

    async def stop(self, grace=None):
        await self._server.stop(grace)

    async def Echo(self, request, context):
        self.peers.add(context.peer())
        yield request

    async def Sizes(self, request, context):
        for size in json.loads(request):
            yield patterned(size)

    async def Fail(self, request, context):
        messages, code, details = json.loads(request)
        for _ in range(messages):
            yield b"before"
        await context.abort(grpc.StatusCode[code], details)

    async def Hold(self, request, context):
        self.holding += 1
        try:
            await context.write(b"first")
            await self.release.wait()
            await context.write(b"last")
        finally:
            self.holding -= 1

    async def Queue(self, request, context):
        """Sends not even its headers."""
        self.holding += 1
        try:
            await self.release.wait()
        finally:
            self.holding -= 1

    async def Flood(self, request, context):
        for number in range(int(request)):
            yield number.to_bytes(4) * 4096
            self.flooded_bytes += 4 * 4096

    async def Metadata(self, request, context):
        yield json.dumps(dict(context.invocation_metadata())).encode()

    async def Unary(self, request, context):
        if request == b"hold":
            self.holding += 1
            await self.release.wait()
        return request + dict(context.invocation_metadata()).get("authorization", "").encode()


def patterned(size):
    """Bytes whose period is prime, so that a piece out of place shows."""
    return (bytes(range(251)) * (size // 251 + 1))[:size]


async def serve_for_a_minute():
    server = GrpcServer()
    await server.start()
    print(server.port, flush=True)
    await asyncio.sleep(60)


if __name__ == "__main__":
    asyncio.run(serve_for_a_minute())
