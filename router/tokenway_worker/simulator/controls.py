"""What one request may tell the simulator, in `custom_params["simulator"]`."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from tokenway_worker.errors import RefusalError
from tokenway_worker.job import Job
from tokenway_worker.simulator.faults import Fault

_FIELD = "custom_params.simulator"
_Count = Annotated[int, Meta(ge=0)]


class Controls(Struct, frozen=True, forbid_unknown_fields=True):
    script: list[_Count] | None = None
    """The ids to emit. EOS follows them."""
    chunk_sizes: list[_Count] | None = None
    """How many tokens each streamed chunk holds. The list repeats."""
    step_seconds: Annotated[float, Meta(ge=0)] | None = None
    fault: Fault | None = None


def read_controls(job: Job, vocab_size: int) -> Controls:
    try:
        # Not strict, because a protobuf Struct turns every number into a float.
        controls = msgspec.convert(job.custom_params.get("simulator", {}), Controls, strict=False)
    except msgspec.ValidationError as error:
        raise RefusalError(_FIELD, str(error)) from None
    if controls.script and max(controls.script) >= vocab_size:
        raise RefusalError(f"{_FIELD}.script", f"holds an id outside the {vocab_size} that exist")
    if controls.chunk_sizes is not None and not any(controls.chunk_sizes):
        raise RefusalError(f"{_FIELD}.chunk_sizes", "needs a size above 0")
    if controls.fault and controls.fault.kind in ("exit", "drop_kv_batch"):
        raise RefusalError(f"{_FIELD}.fault", "only the --fault flag may affect other requests")
    if controls.script is None:
        for field in (job.constraint and job.constraint.kind, *job.unmodelled_fields):
            if field:
                raise RefusalError(field, f"the simulator takes it only with {_FIELD}.script")
    return controls
