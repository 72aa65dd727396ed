"""Whether another attempt can sample the rest of an output, with the start in its prompt."""

from collections.abc import Sequence, Set

from tokenway_pipeline.base.records import replace
from tokenway_pipeline.fleet.features import Feature
from tokenway_pipeline.ports.engine import Constraint, Sampling
from tokenway_pipeline.preparation.prepared import Sample


class CannotResumeError(Exception):
    """Its text tells the client why."""


def sampled_on(
    sample: Sample, sampling: Sampling, ids: Sequence[int], features: Set[Feature]
) -> Sample:
    """The sample with the sampling for what follows `ids`, which a worker with `features` made.

    A penalty that is only the model's default never stands in the way. Where the engine counts
    the output alone, it then starts counting anew.
    """
    needs = sample.needs
    if sampling.seed is not None:
        raise CannotResumeError("the request has a seed")
    for name in "frequency_penalty", "presence_penalty":
        if name in sampling.from_client and getattr(sampling, name):
            raise CannotResumeError(f"the request sets {name}")
    if "repetition_penalty" in sampling.from_client and sampling.repetition_penalty != 1:
        if Feature.PENALIZES_PROMPT not in features:
            raise CannotResumeError("the request sets repetition_penalty")
        needs = {**needs, "repetition_penalty": Feature.PENALIZES_PROMPT}
    return replace(
        sample,
        needs=needs,
        sampling=replace(
            sampling,
            max_new_tokens=sampling.max_new_tokens and sampling.max_new_tokens - len(ids),
            min_new_tokens=max(0, sampling.min_new_tokens - len(ids)),
            constraint=sampling.constraint and _constraint_after(sample, ids),
        ),
    )


def _constraint_after(sample: Sample, ids: Sequence[int]) -> Constraint:
    whole = sample.parsing.constraint if sample.parsing else None
    if whole is None or whole.after is None:
        raise CannotResumeError("a grammar, a schema or tool_choice constrains the whole reply")
    text = sample.model.tokenizer.decode(list(ids), skip_special_tokens=False)
    if text.endswith("\N{REPLACEMENT CHARACTER}"):
        raise CannotResumeError("the tools' grammar cannot start in the middle of a character")
    if (rest := whole.after(text)) is None:
        raise CannotResumeError("a tool call may have begun, and the tools' grammar constrains it")
    return Constraint(rest.kind, rest.text)
