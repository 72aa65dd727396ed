"""`/v1/completions`."""

from collections.abc import Iterable
from typing import Annotated, Any

from msgspec import Meta

from tokenway_worker.errors import RefusalError
from tokenway_worker.http_face.bodies import Count, GenerateBody, read_body
from tokenway_worker.http_face.logprobs import scored_prompt
from tokenway_worker.http_face.openai import OpenAiBody, OpenAiShape, ending
from tokenway_worker.http_face.samples import Sample, Step
from tokenway_worker.http_face.text import token_text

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
    if text := sample.order.own(sample.order.body.text):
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
