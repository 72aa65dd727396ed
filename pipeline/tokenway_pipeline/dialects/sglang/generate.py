"""SGLang's `/generate`."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from tokenway_pipeline.base.errors import FieldError
from tokenway_pipeline.base.ids import new_id
from tokenway_pipeline.base.json import encode, encode_lazily, sse, sse_lazily
from tokenway_pipeline.base.lazy_bytes import ReplyBytes
from tokenway_pipeline.base.records import Record, replace
from tokenway_pipeline.dialects.columns import DONE, JsonColumn, one_for_each
from tokenway_pipeline.dialects.dialect import Dialect
from tokenway_pipeline.dialects.sglang.meta_info import (
    MetaColumns,
    MetaForm,
    MetaInfoWriter,
    aborted_meta_info,
    read_meta_form,
    relayed_sample_id,
)
from tokenway_pipeline.dialects.sglang.schemas import (
    GenerateRequest,
    GenerateResponse,
    SamplingParams,
)
from tokenway_pipeline.fleet.features import Feature
from tokenway_pipeline.model import Model
from tokenway_pipeline.model.formats import Piece
from tokenway_pipeline.ports.engine import LogprobOptions, Logprobs, RequestKind
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.preparation.bodies import Fields
from tokenway_pipeline.preparation.generation import (
    Generation,
    Length,
    SampleOptions,
    Task,
    raw_prompts,
)
from tokenway_pipeline.preparation.prepared import Request, Sample
from tokenway_pipeline.preparation.prompts import PromptInput, check_sample_count, is_batch
from tokenway_pipeline.preparation.sampling import read_constraints
from tokenway_pipeline.processing.writers import ReplyWriter, plain_text
from tokenway_pipeline.relay.job import RelayJob
from tokenway_pipeline.relay.rules import LoraSpelling, RelayRules, outputs_among

T = TypeVar("T")
_PARAMS = "sampling_params."
_DEFAULT_PARAMS = SamplingParams()


class GenerateRelay(RelayRules):
    generates = counts_each_sample = True
    needs = Feature.SGLANG_HTTP
    lora_spelling = LoraSpelling.LORA_PATH
    schema = GenerateRequest
    prompt_fields = ("text", "input_ids")

    def samples_per_prompt(self, fields: Fields) -> object:
        params = fields["sampling_params"]
        params = params[0] if isinstance(params, list) and params else params
        return params.get("n") if isinstance(params, dict) else None

    def asked_outputs(self, fields: Fields) -> set[str]:
        outputs = outputs_among(fields, {"return_logprob": "output_token_logprobs"})
        if "output_token_logprobs" in outputs:
            also = {
                "output_top_logprobs": fields.is_on("top_logprobs_num"),
                "output_token_ids_logprobs": bool(fields["token_ids_logprob"]),
                "input_token_logprobs": self.wants_prompt_logprobs(fields),
            }
            outputs.update(key for key, is_asked in also.items() if is_asked)
        return outputs

    def wants_prompt_logprobs(self, fields: Fields) -> bool:
        start = fields["logprob_start_len"] if fields.is_on("return_logprob") else None
        starts = start if isinstance(start, list) else [start]
        return any(isinstance(one, int) and one >= 0 for one in starts)

    def aborted_reply(self, relay: RelayJob, *, stream: bool) -> bytes:
        ids = [relayed_sample_id(relay, index) for index in range(relay.count)]
        responses = [{"text": "", "output_ids": [], "meta_info": aborted_meta_info(i)} for i in ids]
        if not (relay.is_batch or relay.count > 1):
            return sse(responses[0]) + DONE if stream else encode(responses[0])
        if not stream:
            return encode(responses)
        return b"".join([sse({**r, "index": index}) for index, r in enumerate(responses)]) + DONE


class GenerateDialect(Dialect[GenerateRequest]):
    path = "/generate"
    task = Task.GENERATE
    relay = GenerateRelay()
    schemas = (GenerateRequest,)
    summary = "Continue a prompt, or a batch"
    streams = True
    reply_schema = GenerateResponse

    def read(self, body: GenerateRequest, audit: Audit) -> Generation:
        field, given = _prompt_input(body)
        prompts = raw_prompts(given, field)
        all_params = _each(body.sampling_params or _DEFAULT_PARAMS, "sampling_params", len(prompts))
        counts = [params.n for params in all_params]
        check_sample_count(sum(counts), _PARAMS + "n")
        ids = sample_ids(body.rid, counts, is_batch(given) or sum(counts) > 1)
        wanted = _each(body.return_logprob, "return_logprob", len(prompts))
        all_logprobs = _read_logprobs(body, len(prompts))
        options: list[SampleOptions] = []
        for params, is_wanted, logprobs in zip(all_params, wanted, all_logprobs, strict=True):
            if not is_wanted:
                _warn_of_unread(logprobs, audit)
            if options and options[0].sampling is params:
                options.append(
                    replace(options[0], logprobs=logprobs, ignores_logprobs=not is_wanted)
                )
            else:
                options.append(_read_options(params, is_wanted, logprobs, body, audit))
        named = body.rid if isinstance(body.rid, str) else None
        reply_id = named or (ids[0] if len(ids) == 1 else new_id())
        return Generation(
            reply_id,
            prompts,
            options,
            body.stream,
            RequestKind.NATIVE,
            body,
            ids,
            cache_fields=body,
        )

    def writer(
        self, body: GenerateRequest, generation: Generation, model: Model, request: Request
    ) -> ReplyWriter[Any]:
        form = GenerateForm(
            as_array=is_batch(_prompt_input(body)[1]) or len(generation.sample_ids or ()) > 1,
            incremental=body.stream and body.incremental_streaming_output,
            meta=read_meta_form(
                body, stream=body.stream, base64=False, text=body.return_text_in_logprobs
            ),
            prompt_token_ids=body.return_prompt_token_ids,
        )
        return GenerateReply(form, request.arrived)


def _prompt_input(body: GenerateRequest) -> tuple[str, PromptInput]:
    if body.text is not None and body.input_ids is not None:
        raise FieldError("text", "give either text or input_ids, not both")
    if body.text is not None:
        return "text", body.text
    if body.input_ids is not None:
        return "input_ids", body.input_ids
    raise FieldError("text", "give the prompt as text or as input_ids")


def _each(value: T | list[T], field: str, count: int) -> list[T]:
    """An option's value for each prompt."""
    if not isinstance(value, list):
        return [value] * count
    if len(value) != count:
        raise FieldError(field, f"has {len(value)} entries for {count} prompts")
    return value


def sample_ids(rid: str | list[str] | None, counts: Sequence[int], as_array: bool) -> list[str]:
    if isinstance(rid, list):
        rids: list[str] = _each(rid, "rid", len(counts))
        return [
            one if n == 1 else f"{one}_{index}"
            for one, n in zip(rids, counts, strict=True)
            for index in range(n)
        ]
    if not rid:
        return [new_id() for _ in range(sum(counts))]
    return [f"{rid}_{index}" for index in range(sum(counts))] if as_array else [rid]


def _warn_of_unread(logprobs: LogprobOptions, audit: Audit) -> None:
    given = {
        "logprob_start_len": logprobs.prompt_start is not None,
        "top_logprobs_num": logprobs.top,
        "token_ids_logprob": logprobs.token_ids,
    }
    for name in filter(given.get, given):
        audit.warn(name, "ignored without return_logprob")


def _read_options(
    params: SamplingParams,
    wants_logprobs: bool,
    logprobs: LogprobOptions,
    body: GenerateRequest,
    audit: Audit,
) -> SampleOptions:
    audit.review_extras(params, _PARAMS)
    if params.sampling_seed is not None:
        audit.need(_PARAMS + "sampling_seed", Feature.SEED)
    if params.stream_interval not in (None, 1) and body.stream:
        audit.need(_PARAMS + "stream_interval", Feature.SGLANG)
    length = Length(
        most=params.max_new_tokens,
        most_field=_PARAMS + "max_new_tokens",
        least=params.min_new_tokens,
        least_field=_PARAMS + "min_new_tokens",
        most_is_default="max_new_tokens" not in params.model_fields_set,
    )
    return SampleOptions(
        params,
        length,
        read_constraints(params, _PARAMS),
        logprobs,
        ignores_logprobs=not wants_logprobs,
        field_prefix=_PARAMS,
        seed=params.sampling_seed,
        require_reasoning=body.require_reasoning,
        stream_interval=params.stream_interval,
    )


def _read_logprobs(body: GenerateRequest, count: int) -> list[LogprobOptions]:
    selected: list[Any] = body.token_ids_logprob or []
    shared = not selected or isinstance(selected[0], int)
    columns: Iterable[Any] = zip(
        _each(body.logprob_start_len, "logprob_start_len", count),
        _each(body.top_logprobs_num, "top_logprobs_num", count),
        _each([selected] * count if shared else selected, "token_ids_logprob", count),
        strict=True,
    )
    return [
        LogprobOptions(start if start >= 0 else None, top, ids or ()) for start, top, ids in columns
    ]


class GenerateForm(Record):
    as_array: bool
    incremental: bool
    prompt_token_ids: bool
    meta: MetaForm


class GenerateWriter(MetaInfoWriter):
    """Writes what `GenerateResponse` describes."""

    def __init__(self, sample: Sample, form: GenerateForm, arrived: float) -> None:
        super().__init__(sample)
        self._form = form
        self.is_cumulative = not form.incremental
        self._text = JsonColumn(b'""')
        self._ids = JsonColumn()
        self._meta = MetaColumns(sample, form.meta, arrived)
        self._prompt_ids = JsonColumn()
        if form.prompt_token_ids:
            self._prompt_ids.extend(list(sample.prompt_ids))
        self._has_news = False

    def add(self, pieces: Sequence[Piece], ids: list[int], logprobs: Logprobs | None) -> None:
        self._has_news = self._has_news or bool(ids)
        self._text.extend(plain_text(pieces))
        self._ids.extend(ids)
        if logprobs is not None:
            self._meta.add(logprobs)

    def events(self) -> ReplyBytes:
        if not self._has_news and self.finish is None:
            return b""
        self._has_news = False
        response = self.take(keep=not self._form.incremental)
        if self._form.as_array:
            response["index"] = self.sample.index
        return sse_lazily(response)

    def take(self, *, keep: bool) -> dict[str, Any]:
        response: dict[str, Any] = {
            "text": self._text.take(keep=keep),
            "output_ids": self._ids.take(keep=keep),
            "meta_info": self._meta.take(self, keep=keep),
        }
        if self._form.prompt_token_ids:
            response["prompt_token_ids"] = self._prompt_ids.take(keep=keep)
        return response


class GenerateReply(ReplyWriter[GenerateWriter]):
    def __init__(self, form: GenerateForm, arrived: float) -> None:
        super().__init__()
        self._form = form
        self._arrived = arrived

    def sample_writer(self, sample: Sample) -> GenerateWriter:
        return GenerateWriter(sample, self._form, self._arrived)

    def body(self) -> ReplyBytes:
        if not self._form.as_array:
            return encode_lazily(self.samples[0].take(keep=False))
        return encode_lazily(one_for_each(self.in_order(), lambda one: one.take(keep=False)))

    def closing_events(self) -> bytes:
        return DONE
