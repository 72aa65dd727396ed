"""Connects to a worker's URL, and finds out which protocol is spoken there."""

import asyncio
from pkgutil import resolve_name
from typing import cast

from tokenway.backends.adapter import Adapter
from tokenway.backends.address import Address, Endpoint
from tokenway.backends.grpc.channel import GrpcChannel
from tokenway.backends.http.call import connection_error
from tokenway.backends.http.channel import HttpChannel
from tokenway.config import RouterConfig
from tokenway.config.tls import ClientTls
from tokenway_pipeline.base.errors import WorkerError
from tokenway_pipeline.ports.engine import Backend
from tokenway_pipeline.ports.engine_http import RelayBackend

# The adapters by the names that `GET /workers` shows, in the order in which they are tried.
# Each is imported when its turn comes, and is made from a channel of its kind.
GRPC_PROTOCOLS = {
    "sglang-grpc": "tokenway.backends.sglang.grpc_adapter:SglangGrpcAdapter",
    "sglang-api-v1": "tokenway.backends.sglang.api_adapter:SglangApiAdapter",
    "vllm-grpc": "tokenway.backends.vllm.adapter:VllmGrpcAdapter",
}
HTTP_PROTOCOLS = {
    "openai-http": "tokenway.backends.openai.adapter:OpenAIHttpAdapter",
    "sglang-http": "tokenway.backends.sglang.http_adapter:SglangHttpAdapter",
}
UNPAIRED_PROTOCOLS = frozenset({"openai-http"})  # These have no way to hand over a KV cache.


class Connection:
    """Outlives the process at its address, which may come back as another engine."""

    def __init__(
        self, address: Address, api_key: str | None, config: RouterConfig, tls: ClientTls
    ) -> None:
        self._channel = _open_channel(address, api_key or config.worker_api_key, config, tls)
        self.endpoint = self._channel.endpoint
        self._protocols = HTTP_PROTOCOLS if address.is_http else GRPC_PROTOCOLS
        self.protocol: str | None = None  # until the worker has answered
        self.adapter = self._adapter_for(next(iter(self._protocols)))

    @property
    def backend(self) -> Backend | RelayBackend:
        """The adapter, as the pipeline knows it."""
        return cast(Backend | RelayBackend, self.adapter)

    async def detect(self, timeout: float) -> bool:
        """Whether the protocol has changed. Raises `WorkerError` if none is spoken."""
        for name in self._protocols:
            adapter = self._adapter_for(name)
            try:
                async with asyncio.timeout(timeout):
                    is_spoken = await adapter.is_spoken()
            except TimeoutError as error:
                raise connection_error(error) from None
            if is_spoken:
                changed = name != self.protocol
                self.protocol, self.adapter = name, adapter
                return changed
        raise WorkerError(501, f"its protocol is none of these: {', '.join(self._protocols)}")

    async def close(self) -> None:
        await self._channel.close()

    def _adapter_for(self, name: str) -> Adapter:
        if name == self.protocol:
            return self.adapter
        adapter: Adapter = resolve_name(self._protocols[name])(self._channel)
        return adapter


def _open_channel(
    address: Address, key: str | None, config: RouterConfig, tls: ClientTls
) -> GrpcChannel | HttpChannel:
    endpoint = Endpoint(
        address.host,
        address.port,
        connect_timeout=config.connect_timeout_secs,
        tls=tls if address.uses_tls else None,
        metadata=(("authorization", f"Bearer {key}"),) if key else (),
        admin_key=config.worker_admin_api_key,
    )
    if address.is_http:
        # A client's key that is meant for the router must not reach whoever was registered.
        passes = not config.may_have_client_keys
        return HttpChannel(endpoint, config.health_check_endpoint, passes_credentials=passes)
    return GrpcChannel(endpoint, config.grpc_transport)
