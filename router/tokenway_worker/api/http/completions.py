"""`/v1/completions` and `/v1/embeddings`, which take their prompts in the same forms."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tokenway_worker.api.http.bodies import Count, GenerateBody, SamplingParams, read_body
from tokenway_worker.api.http.meta_info import scored_prompt
from tokenway_worker.api.http.openai import OpenAiBody, OpenAiShape, ending
from tokenway_worker.api.http.samples import Sample, Step, token_text
from tokenway_worker.core.outputs import embedding_of
from tokenway_worker.errors import RefusalError

Prompts = str | list[Count | str | list[Count]]


class CompletionBody(OpenAiBody, kw_only=True):
    prompt: Prompts
    max_tokens: Annotated[int, Meta(ge=1)] = 16
    echo: bool | None = None
    logprobs: Count | None = None


def read_completion(raw: bytes) -> tuple[GenerateBody, "CompletionShape"]:
    completion = read_body(raw, CompletionBody)
    body = GenerateBody(
        **completion.generate_fields(raw, completion.max_tokens),
        **prompt_field("prompt", completion.prompt),
        return_logprob=completion.logprobs is not None,
        top_logprobs_num=completion.logprobs,
        # As in SGLang, `logprobs: 0` echoes the prompt without scoring it.
        logprob_start_len=0 if completion.echo and completion.logprobs else -1,
    )
    return body, CompletionShape(completion)


def prompt_field(name: str, prompts: Prompts) -> dict[str, Any]:
    """The field of `/generate` that takes these."""
    kinds = {str} if isinstance(prompts, str) else set(map(type, prompts))
    if not prompts or len(kinds) > 1:
        raise RefusalError(name, "must be text or ids, or a list of either")
    return {"text" if kinds == {str} else "input_ids": prompts}


class CompletionShape(OpenAiShape):
    whole_object = chunk_object = "text_completion"

    def __init__(self, completion: CompletionBody) -> None:
        super().__init__(completion)
        self._completion = completion

    def choice(self, step: Step) -> dict[str, Any]:
        echo = _prompt_text(step.sample) if self._completion.echo and step.is_first else ""
        choice = {"text": echo + step.text, "logprobs": _logprobs(step), **ending(step.finish)}
        if self._completion.return_token_ids:
            choice["token_ids"] = step.tokens.ids
            if step.is_first:
                choice["prompt_token_ids"] = step.sample.job.prompt
        return choice

    def chunk_choices(self, step: Step) -> Iterable[dict[str, Any]]:
        return [self.choice(step)]

    def hidden_states_choice(self, states: list[Any]) -> dict[str, Any]:
        return {"text": "", "logprobs": None, "hidden_states": states}


def _prompt_text(sample: Sample) -> str:
    if text := sample.spec.own(sample.spec.body.text):
        return text
    tokenizer = sample.tokenizer
    return tokenizer.decode(sample.job.prompt, skip_special_tokens=True) if tokenizer else ""


def _logprobs(step: Step) -> dict[str, Any] | None:
    sample, tokens = step.sample, step.tokens
    if sample.job.logprobs is None:
        return None
    ids, values, rows = scored_prompt(sample) if step.is_first else ([], [], [])
    values += tokens.logprobs
    return {
        "text_offset": [-1] * len(values),
        "token_logprobs": values,
        "tokens": [token_text(sample.tokenizer, t) for t in (ids + tokens.ids)[: len(values)]],
        "top_logprobs": [
            {token_text(sample.tokenizer, t): v for v, t in zip(*row, strict=True)} if row else None
            for row in (*rows, *tokens.top)
        ],
    }


class EmbeddingRequest(Struct):
    input: Prompts
    model: str = "default"
    rid: str | list[str] | None = None
    lora_path: str | list[str | None] | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    encoding_format: Literal["float", "base64"] = "float"

    def to_generate(self) -> GenerateBody:
        return GenerateBody(
            **prompt_field("input", self.input),
            rid=self.rid,
            lora_path=self.lora_path,
            return_hidden_states="last",
            sampling_params=SamplingParams(max_new_tokens=0),
        )

    def whole(self, steps: list[Step]) -> Any:
        samples = [step.sample for step in steps]
        data = [
            {"embedding": self._vector(s), "index": s.index, "object": "embedding"} for s in samples
        ]
        tokens = sum(len(sample.job.prompt) for sample in samples)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"data": data, "model": self.model, "object": "list", "usage": usage}

    def _vector(self, sample: Sample) -> Any:
        vector = embedding_of(sample.extras, self.dimensions)
        return vector.tobytes() if self.encoding_format == "base64" else vector.tolist()
