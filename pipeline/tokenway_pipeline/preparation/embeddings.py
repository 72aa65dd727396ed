"""Prepares an embeddings request. Each input is a sample that generates nothing."""

from tokenway_pipeline.errors import FieldError
from tokenway_pipeline.ids import new_id
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.preparation.generate import sample_ids
from tokenway_pipeline.preparation.loras import for_each_prompt
from tokenway_pipeline.preparation.prepared import EmbeddingForm, Prepared, Sample
from tokenway_pipeline.preparation.prompts import is_batch, read_prompts
from tokenway_pipeline.preparation.sampling import Length, read_sampling, read_stops
from tokenway_pipeline.preparation.target import Target
from tokenway_pipeline.protocols.common import SamplingFields
from tokenway_pipeline.protocols.embeddings import EmbeddingRequest

_NO_FIELDS = SamplingFields()
_NO_OUTPUT = Length(most=0, most_field="", least=0, least_field="", most_is_default=True)


def prepare_embeddings(request: EmbeddingRequest, target: Target, audit: Audit) -> Prepared:
    model, given = target.model, request.input
    if isinstance(given, list) and given and isinstance(given[0], dict):
        cause = "a gRPC worker takes text and token ids; objects take an http:// worker"
        raise FieldError("input", cause, code="unsupported_parameter")
    special = request.add_special_tokens
    prompts = read_prompts(given, "input", model, add_special_tokens=special)  # type: ignore[arg-type]
    ids = sample_ids(request.rid, [1] * len(prompts), is_batch(given))  # type: ignore[arg-type]
    loras = for_each_prompt(target.loras, len(prompts))
    sampling = read_sampling(_NO_FIELDS, _NO_OUTPUT, {}, model, audit, kind=None)
    stops = read_stops(_NO_FIELDS, model)
    samples = [
        Sample(
            id=ids[index],
            index=index,
            prompt_index=index,
            pool=target.pool,
            model=model,
            routing_key=target.routing_key,
            prompt_ids=prompt.ids,
            prompt_text=prompt.text,
            sampling=sampling,
            stops=stops,
            logprobs=None,
            extras=None,
            stream_interval=None,
            needs=audit.needs,
            lora=loras[index],
            embeds=True,
        )
        for index, prompt in enumerate(prompts)
    ]
    form = EmbeddingForm(
        request.model or model.name, request.encoding_format == "base64", request.dimensions
    )
    request_id = request.rid if request.rid and isinstance(request.rid, str) else new_id()
    return Prepared(request_id, samples, False, form, audit.warning_texts())
