"""What a trainer asks of a session, and what that does to each of the agent's requests."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from tokenway_pipeline.base.errors import FieldError
from tokenway_pipeline.base.records import replace
from tokenway_pipeline.dialects.sglang.schemas import SamplingParams
from tokenway_pipeline.fleet import Catalog, Pool
from tokenway_pipeline.fleet.features import Feature
from tokenway_pipeline.preparation.audit import Audit, refuse_unmet_needs
from tokenway_pipeline.preparation.field_rules import Rules
from tokenway_pipeline.preparation.generation import Length, SampleOptions
from tokenway_pipeline.preparation.pools import find_pool, read_loras
from tokenway_pipeline.preparation.sampling import read_constraints, read_sampling
from tokenway_pipeline.preparation.schemas import Body, Count, SamplingFields

TENSOR_FEATURES = {"routed_experts": Feature.ROUTED_EXPERTS, "indexer_topk": Feature.INDEXER_TOPK}
_PREFIX = "sampling_params."


class SessionSampling(SamplingFields):
    """As in SGLang's `sampling_params`. One that is left out is the agent's to choose."""

    n: Literal[1] = 1
    max_new_tokens: Annotated[Count, Field(ge=1)] | None = None
    min_new_tokens: Count | None = None
    sampling_seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None

    ENGINE_FIELDS: ClassVar[Rules] = SamplingParams.ENGINE_FIELDS

    def outrank(self, options: SampleOptions, audit: Audit) -> SampleOptions:
        given = self.model_fields_set & SamplingFields.model_fields.keys() - {"n"}
        sampling = options.sampling.model_copy(update={name: getattr(self, name) for name in given})
        length = options.length
        if self.max_new_tokens is not None:
            field = _PREFIX + "max_new_tokens"
            length = replace(
                length, most=self.max_new_tokens, most_field=field, most_is_default=True
            )
        if self.min_new_tokens is not None:
            field = _PREFIX + "min_new_tokens"
            length = replace(length, least=self.min_new_tokens, least_field=field)
        if self.sampling_seed is not None:
            audit.need(_PREFIX + "sampling_seed", Feature.SEED)
            options = replace(options, seed=self.sampling_seed, seed_is_optional=False)
        constraints = read_constraints(self, _PREFIX) or options.constraints
        return replace(options, sampling=sampling, length=length, constraints=constraints)


class SessionOptions(Body):
    """The body that creates a session."""

    # It stands in a URL's path, where a dot at its start could make it a step upwards.
    session_id: Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.:-]{0,127}$")] | None = None
    model: str | None = None
    tenant: str | None = None
    sampling_params: SessionSampling = Field(default_factory=SessionSampling)
    return_routed_experts: bool = False
    return_indexer_topk: bool = False
    keep_reasoning: bool = True
    max_seq_len: Annotated[Count, Field(ge=2)] | None = None
    metadata: dict[str, Any] = Field(default_factory=dict)

    @property
    def tensors(self) -> list[str]:
        return [name for name in TENSOR_FEATURES if getattr(self, f"return_{name}")]

    def pools(self, catalog: Catalog) -> Sequence[Pool]:
        """Those that its turns may go to."""
        if self.model or len(catalog.pools) < 2:
            return [find_pool(catalog, self.model)]
        return list(catalog.pools.values())

    def check(self, pools: Sequence[Pool], audit: Audit) -> None:
        """Refuses what none of them can give, so that no episode starts in vain."""
        for name in self.sampling_params.model_extra or ():
            if name not in SessionSampling.ENGINE_FIELDS:
                raise FieldError(_PREFIX + name, "is not one of SGLang's sampling parameters")
        audit.review_extras(self.sampling_params, _PREFIX)
        for name in audit.needs:
            cause = "only the engine's own server reads it, and a session's turns go as token ids"
            raise FieldError(name, cause, code="unsupported_parameter")
        refusals = []
        for pool in pools:
            try:
                return self._check_pool(pool)
            except FieldError as error:
                refusals.append(error)
        raise refusals[0]

    def _check_pool(self, pool: Pool) -> None:
        audit, model, workers = Audit(), pool.model, pool.token_workers
        workers = [worker for worker in workers if not worker.profile.embeds]
        if model is None or not workers:
            cause = f"{pool.name!r} has no worker that generates from token ids, or no tokenizer"
            raise FieldError("model", cause, code="unsupported_parameter")
        if model.chat_template is None:
            cause = f"{pool.name!r} has no chat template; start the router with --chat-template"
            raise FieldError("model", cause, code="unsupported_parameter")
        read_loras(self.model, None, pool, workers)
        for name in self.tensors:
            audit.need(f"return_{name}", TENSOR_FEATURES[name])
        length = Length(None, "", 0, "", most_is_default=True)
        blank = SampleOptions(SamplingFields(), length, {}, field_prefix=_PREFIX)
        options = self.sampling_params.outrank(blank, audit)
        options.length.check(0, model)
        read_sampling(options, None, model, audit)
        refuse_unmet_needs(audit.needs, workers)
