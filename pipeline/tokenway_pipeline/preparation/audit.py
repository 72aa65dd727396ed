"""Accounts for every field: it is honoured, needs a certain worker, or earns a warning."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenway_pipeline.base.errors import FieldError
from tokenway_pipeline.fleet import Worker, can_serve
from tokenway_pipeline.fleet.features import Feature
from tokenway_pipeline.preparation.schemas import Body


@dataclass(slots=True)
class Audit:
    needs: dict[str, Feature] = field(default_factory=dict)
    warnings: dict[str, str] = field(default_factory=dict)

    def need(self, name: str, feature: Feature) -> None:
        self.needs[name] = feature

    def warn(self, name: str, cause: str) -> None:
        self.warnings[name] = cause

    def review_extras(self, body: Body, prefix: str = "") -> None:
        """Sort the fields that the body's model does not declare."""
        for name, value in (body.model_extra or {}).items():
            if rule := body.ENGINE_FIELDS.get(name):
                if is_default(value, rule.default):
                    continue
                if rule.needs is None:
                    raise no_engine_reads(prefix + name)
                self.need(prefix + name, rule.needs)
            elif name in body.IGNORED_FIELDS:
                self.warn(prefix + name, "ignored, since it is not sent with token ids")
            elif name not in body.INERT_FIELDS:
                self.warn(prefix + name, "ignored, since it is unknown to the router")

    def warning_texts(self) -> list[str]:
        return [f"{name}: {cause}" for name, cause in self.warnings.items()]


def no_engine_reads(name: str) -> FieldError:
    cause = (
        "this fleet's workers do not read it on this route, and would answer as if it were unset"
    )
    return FieldError(name, cause, code="unsupported_parameter")


def is_default(value: Any, default: Any) -> bool:
    if value is None or value in ("", {}) or value == default:
        return True
    # A batch can repeat the default for each of its prompts.
    return isinstance(value, list) and all(item is None or item == default for item in value)


def refuse_unmet_needs(needs: Mapping[str, Feature], workers: Sequence[Worker]) -> None:
    for name, feature in needs.items():
        if not any(feature in worker.profile.features for worker in workers):
            cause = f"no worker of this fleet can honour it; that takes {feature.value}"
            raise FieldError(name, cause, code="unsupported_parameter")
    # Half a pair is a 503 for selection to report, and no fault of these fields.
    if needs and can_serve(workers) and not can_serve(workers, needs.values()):
        raise no_one_can_honour(needs)


def no_one_can_honour(needs: Mapping[str, Feature]) -> FieldError:
    cause = "no one worker, or pair of workers, can honour this"
    return FieldError(", ".join(needs), cause, code="unsupported_parameter")
