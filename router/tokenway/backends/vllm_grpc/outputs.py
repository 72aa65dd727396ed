"""Reads a GenerateResponse's logprobs into the pipeline's own types."""

from collections.abc import Iterable
from operator import itemgetter

from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from tokenway_pipeline.engine import Logprobs, Row


def read_output_logprobs(message: pb.OutputLogProbs, top: int, start: int = 0) -> Logprobs:
    rows = _likeliest(message.top_logprobs[start:], top)
    return Logprobs(message.token_logprobs[start:], message.token_ids[start:], rows)


def read_input_logprobs(message: pb.InputLogProbs, top: int, start: int) -> Logprobs | None:
    """vLLM scores the whole prompt. As with SGLang, the position `start` itself has no value."""
    if not message.token_ids:
        return None
    scored = message.token_logprobs[start + 1 :]
    values = [None, *(entry.value if entry.HasField("value") else None for entry in scored)]
    rows = [([], []), *_likeliest(message.top_logprobs[start + 1 :], top)] if top else []
    return Logprobs(values, message.token_ids[start:], rows)


def _likeliest(rows: Iterable[pb.TopLogProbs], count: int) -> list[Row]:
    """A row opens with the position's own token, however unlikely it was."""
    ranked = (
        sorted(zip(row.values, row.token_ids, strict=False), key=itemgetter(0), reverse=True)[
            :count
        ]
        for row in rows
    )
    return [([value for value, _ in row], [token for _, token in row]) for row in ranked]
