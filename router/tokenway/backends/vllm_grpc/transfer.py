"""Writes the `kv_transfer_params` with which a pair's KV cache goes from prefill to decode."""

import json
from dataclasses import dataclass

from tokenway_pipeline.engine import Bootstrap, EngineRequest
from tokenway_pipeline.records import replace

_PREFILL = {"do_remote_decode": True, "do_remote_prefill": False}
_DECODE = {"do_remote_decode": False, "do_remote_prefill": True}


@dataclass(frozen=True, slots=True)
class Connector:
    """A worker's KV connector. All but Mooncake's take NIXL's parameters, or need none."""

    name: str = ""
    engine_id: str = ""
    dp_size: int = 1

    def prefill_leg(
        self, request: EngineRequest, bootstrap: Bootstrap
    ) -> tuple[EngineRequest, str]:
        """The request with its parameters, and decode's where the engine will not return them."""
        # Decode makes the first token again. Some versions keep no cache for one that stopped.
        one_token = replace(
            request.sampling,
            max_new_tokens=1,
            min_new_tokens=0,
            ignore_eos=True,
            stop_token_ids=(),
            constraint=None,
        )
        request = replace(request, sampling=one_token)
        if self.name != "MooncakeConnector":
            return replace(request, handoff=json.dumps(_PREFILL)), ""
        engine_id, rank = self.engine_id, request.dp_rank
        if self.dp_size > 1:  # Decode must name the rank, so the engine cannot be left to choose.
            rank = bootstrap.room % self.dp_size if rank is None else rank
            engine_id += f"_dp{rank}"
        host = f"[{bootstrap.host}]" if ":" in bootstrap.host else bootstrap.host
        transfer = {"transfer_id": f"xfer-{request.id}"}
        source = {
            "remote_engine_id": engine_id,
            "remote_bootstrap_addr": f"http://{host}:{bootstrap.port}",
        }
        request = replace(request, dp_rank=rank, handoff=json.dumps(_PREFILL | transfer))
        return request, json.dumps(_DECODE | transfer | source)
