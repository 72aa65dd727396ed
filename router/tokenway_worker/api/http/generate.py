"""The replies of `/generate`."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from tokenway_worker.api.http.bodies import is_batch
from tokenway_worker.api.http.meta_info import (
    output_columns,
    prompt_columns,
    summary,
    whole_meta_info,
)
from tokenway_worker.api.http.replying import error_object, status_of
from tokenway_worker.api.http.samples import Sample, Step
from tokenway_worker.core.outputs import Tokens
from tokenway_worker.errors import RequestError


class GenerateShape:
    headers_come_first = True

    def __init__(self, *, incremental: bool) -> None:
        self._incremental = incremental
        self._texts: defaultdict[int, str] = defaultdict(str)
        self._columns: defaultdict[int, dict[str, list[Any]]] = defaultdict(dict)
        self._prompt_columns: dict[int, dict[str, Any]] = {}

    def whole(self, steps: list[Step]) -> Any:
        results = [_result(s.sample, s.text, s.tokens.ids, whole_meta_info(s)) for s in steps]
        return results if _is_one_of_many(steps[0].sample) else results[0]

    def events(self, step: Step) -> Iterable[Any]:
        return [self._event(step)]

    def closing_events(self, samples: list[Sample]) -> Iterable[Any]:
        return ()

    def failure_event(self, sample: Sample, error: RequestError) -> Any:
        event = self._event(Step(sample, Tokens(), "", is_first=False, finish=None))
        event["meta_info"]["finish_reason"] = {
            "type": "abort",
            "message": str(error),
            "status_code": status_of(error),
            "err_type": error_object(error)["type"],
        }
        return event

    def _event(self, step: Step) -> dict[str, Any]:
        sample, index = step.sample, step.sample.index
        text, ids, columns = step.text, step.tokens.ids, output_columns(step)
        if step.is_first:
            self._prompt_columns[index] = prompt_columns(sample)
        if not self._incremental:
            self._texts[index] += text
            for name, entries in columns.items():
                self._columns[index].setdefault(name, []).extend(entries)
            text, columns = self._texts[index], self._columns[index]
            ids = sample.generation.output.ids[: sample.tokens_sent]
        meta = summary(sample, step.finish) | self._prompt_columns.get(index, {}) | columns
        event = _result(sample, text, ids, meta)
        return event | {"index": index} if _is_one_of_many(sample) else event


def refusal_event(error: RequestError) -> Any:
    """SGLang has sent its 200 by the time that it checks a streamed request."""
    details = {"type": "invalid_request_error", "code": 400, "retryable": False}
    return {"error": {"message": str(error), **details}}


def _is_one_of_many(sample: Sample) -> bool:
    return is_batch(sample.spec.body) or sample.spec.params.n > 1


def _result(sample: Sample, text: str, ids: list[int], meta: dict[str, Any]) -> dict[str, Any]:
    result: dict[str, Any] = {"text": text} if sample.tokenizer else {}
    result |= {"output_ids": ids, "meta_info": meta}
    if sample.spec.body.return_prompt_token_ids:
        result["prompt_token_ids"] = sample.job.prompt
    return result
