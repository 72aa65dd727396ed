"""Finds the LoRA adapters that a request names, in any of the engines' spellings."""

from collections.abc import Sequence
from typing import Any

from tokenway_pipeline.errors import FieldError
from tokenway_pipeline.fleet import PLACEHOLDER_MODEL, Pool

# One adapter for all prompts, or one for each. None is the base model; so is the empty tuple.
Loras = tuple[str | None, ...]

_MOST_NAMES_SHOWN = 20


class UnknownLoraError(FieldError):
    def __init__(self, field: str, name: str, pool: Pool) -> None:
        known = pool.lora_names()
        shown = ", ".join(known[:_MOST_NAMES_SHOWN]) + ", ..." * (len(known) > _MOST_NAMES_SHOWN)
        cause = f"no worker of {pool.name!r} that can take this request has a LoRA adapter named "
        cause += f"{name[:200]!r}; " + (f"these are loaded: {shown}" if known else "none is loaded")
        super().__init__(field, cause, code="model_not_found")
        if field == "model":
            self.status = 404


def read_loras(model: object, lora_path: object, pool: Pool, *, relays: bool) -> Loras:
    """Refuses adapters that no worker of this kind has."""
    if not lora_path and (not model or model == pool.name):
        return ()
    loras, field = _listed(lora_path), "lora_path"
    if named := lora_in_model(model, pool, guesses=not loras):
        if any(lora != named for lora in loras):
            raise FieldError(field, f"differs from the adapter that model names, {named[:200]!r}")
        loras, field = loras or (named,), "model"
    for lora in filter(None, dict.fromkeys(loras)):
        if not any(worker.relays == relays for worker in pool.workers_with({lora})):
            raise UnknownLoraError(field, lora, pool)
    return loras


def lora_in_model(model: object, pool: Pool, *, guesses: bool) -> str | None:
    """With `guesses`, a name that is not known is taken for an adapter's where LoRA is turned
    on, so that a typing error is not answered by the base model."""
    if not isinstance(model, str) or model in ("", pool.name):
        return None
    listed = [loras for worker in pool.workers if (loras := worker.profile.loras) is not None]
    if any(model in loras for loras in listed):
        return model
    for base in (pool.name, PLACEHOLDER_MODEL):
        if model.startswith(base + ":"):
            return model[len(base) + 1 :].strip() or None
    if guesses and listed and model != PLACEHOLDER_MODEL and model not in pool.aliases:
        if all(worker.profile.model_names for worker in pool.workers):
            return model  # Only SGLang reads a colon.
        return model.split(":", 1)[-1].strip() or None
    return None


def for_each_prompt(loras: Loras, count: int) -> Sequence[str | None]:
    if len(loras) <= 1:
        return (loras or (None,)) * count
    if len(loras) != count:
        raise FieldError("lora_path", f"has {len(loras)} entries for {count} prompts")
    return loras


def _listed(lora_path: object) -> Loras:
    names: list[Any] = lora_path if isinstance(lora_path, list) else [lora_path]
    if not all(name is None or isinstance(name, str) for name in names):
        raise FieldError("lora_path", "must be an adapter's name, or a list of names and nulls")
    return tuple(name or None for name in names) if any(names) else ()
