"""What building gives to dispatch."""

from collections.abc import Mapping

from tokenway_pipeline.engine import EngineRequest, Finish
from tokenway_pipeline.engine_http import RelayRequest
from tokenway_pipeline.fleet import Worker
from tokenway_pipeline.records import Record, replace
from tokenway_pipeline.selection.placement import Placement


class Leg(Record):
    worker: Worker
    request: EngineRequest | RelayRequest

    def after(self, prefill: Finish) -> "Leg":
        assert isinstance(self.request, EngineRequest)
        return Leg(self.worker, replace(self.request, handoff=prefill.handoff))


class Call(Record):
    """One attempt at a job. The last leg is the one that generates."""

    placement: Placement
    legs: tuple[Leg, ...]
    engine_ids: Mapping[str, str]  # by the id that the client knows
    in_sequence: bool = False  # whether the second leg needs what the first one ends with
