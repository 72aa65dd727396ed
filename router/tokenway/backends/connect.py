"""Chooses the adapter for a worker's URL."""

from tokenway.backends.address import Address
from tokenway.backends.sglang_grpc.adapter import SglangGrpcAdapter
from tokenway.backends.sglang_http.adapter import SglangHttpAdapter
from tokenway.backends.transports.endpoint import Endpoint
from tokenway.config import RouterConfig


def connect(
    address: Address, api_key: str | None, config: RouterConfig
) -> SglangGrpcAdapter | SglangHttpAdapter:
    key = api_key or config.worker_api_key
    endpoint = Endpoint(
        address.host,
        address.port,
        connect_timeout=config.connect_timeout_secs,
        tls=config.worker_tls() if address.uses_tls else None,
        metadata=(("authorization", f"Bearer {key}"),) if key else (),
    )
    if address.is_http:
        # A client's key that is meant for the router must not reach whoever was registered.
        passes = not config.api_key
        return SglangHttpAdapter(endpoint, config.health_check_endpoint, passes_credentials=passes)
    return SglangGrpcAdapter(endpoint, config.grpc_transport)
