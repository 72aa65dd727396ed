"""Finds the pool that a request names."""

from collections.abc import Mapping

from tokenway_pipeline.errors import FieldError, NoWorkerError, TokenwayError
from tokenway_pipeline.fleet import Pool
from tokenway_pipeline.preparation.loras import lora_in_model


def find_pool(pools: Mapping[str, Pool], name: object) -> Pool:
    """A fleet with one model takes any name. A LoRA adapter leads to its base model."""
    if len(pools) == 1:
        return next(iter(pools.values()))
    if not pools:
        raise NoWorkerError("no worker is ready")
    if isinstance(name, str) and name in pools:
        return pools[name]
    known = ", ".join(sorted(pools))
    if not name:
        raise FieldError("model", f"is required, since several are served: {known}")
    loras = {pool: lora_in_model(name, pool, guesses=False) for pool in pools.values()}
    bases = [pool for pool in loras if loras[pool]]
    if len(bases) > 1:
        spellings = " or ".join(f"{pool.name}:{loras[pool]:.200}" for pool in bases)
        raise FieldError("model", f"could be an adapter of several models; say {spellings}")
    if bases:
        return bases[0]
    message = f"model: {str(name)[:200]!r} is not served; these are: {known}"
    raise TokenwayError(404, message, param="model", code="model_not_found")
