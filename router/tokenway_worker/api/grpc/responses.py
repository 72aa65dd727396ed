"""Writes the messages of the streaming calls: Generate and SubscribeKvEvents."""

import time
from collections.abc import AsyncIterator

from msgspec.structs import replace
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tokenway_worker.api.grpc.extension import attach_outputs, read_options, row_pieces
from tokenway_worker.core.engine import Batch, Cleared, Removed, Stored
from tokenway_worker.core.generation import Generation
from tokenway_worker.core.outputs import Row, Tokens
from tokenway_worker.settings import WorkerSettings


async def responses(
    generation: Generation, settings: WorkerSettings, request: pb.GenerateRequest
) -> AsyncIterator[pb.GenerateResponse]:
    chunk, chunks_sent, tokens_sent = Tokens(), 0, 0
    announced, stream = "", request.stream
    if stream:
        async for chunk in generation.chunks():
            version = "" if settings.stock_protocol else generation.version_at(tokens_sent)
            if chunks_sent and version != announced:
                news = pb.GenerateResponse(request_id=generation.job.id)
                _fill(news.chunk, generation, Tokens(), tokens_sent, with_prompt=False)
                attach_outputs(news, version, [], None)
                yield news
            announced = version
            chunks_sent += 1
            tokens_sent += len(chunk.ids)
            response = pb.GenerateResponse(request_id=generation.job.id)
            response.chunk.token_ids.extend(chunk.ids)
            _fill(response.chunk, generation, chunk, tokens_sent, with_prompt=chunks_sent == 1)
            attach_outputs(response, version if chunks_sent == 1 else "", chunk.masks, None)
            yield response

    finish = await generation.outcome()
    output = generation.output
    whole = settings.complete_repeats == "everything" or chunks_sent <= 1
    # SGLang's Python servicer repeats its last chunk here, but with every selected row.
    repeated = output if whole else replace(chunk, selected=output.selected)
    complete = pb.GenerateComplete(
        output_ids=repeated.ids,
        finish_reason=finish.reason,
        matched_token_id=finish.matched_id,
        matched_stop_str=finish.matched_text,
    )
    _fill(complete, generation, repeated, len(output.ids), with_prompt=whole)
    response = pb.GenerateResponse(request_id=generation.job.id, complete=complete)
    if not settings.stock_protocol:
        masks = [] if stream else output.masks
        spans, extras = generation.weight_versions(), generation.collect_extras()
        # One span says no more than the version, unless it corrects what was announced.
        is_news = len(spans) > 1 or announced not in ("", spans[0].version)
        piece_bytes = read_options(request).piece_bytes if extras and extras.rows else 0
        for piece in row_pieces(generation.job.id, extras, piece_bytes) if extras else ():
            yield piece
        version = spans[-1].version
        attach_outputs(response, version, masks, extras, spans if is_news else (), piece_bytes)
    yield response


def _fill(
    message: pb.GenerateStreamChunk | pb.GenerateComplete,
    generation: Generation,
    tokens: Tokens,
    completion_tokens: int,
    *,
    with_prompt: bool,
) -> None:
    job, prefilled = generation.job, generation.prefilled
    message.prompt_tokens = generation.prompt_tokens
    message.completion_tokens = completion_tokens
    if prefilled is None:
        return
    message.cached_tokens = prefilled.cached_tokens
    if job.logprobs is None:
        return
    logprobs = message.output_logprobs
    logprobs.token_ids.extend(tokens.ids[: len(tokens.logprobs)])
    logprobs.token_logprobs.extend(tokens.logprobs)
    logprobs.top_logprobs.extend(_rows(tokens.top))
    logprobs.token_ids_logprobs.extend(_rows(tokens.selected))

    if with_prompt and (scored := prefilled.scored_prompt):
        # The token at the start position leads the list, without a value and with an empty row.
        logprobs_in = message.input_logprobs
        logprobs_in.token_ids.extend(job.prompt[job.logprobs.prompt_start :])
        for value in (None, *scored.logprobs):
            logprobs_in.token_logprobs.add(value=value)
        if job.logprobs.top_count:
            logprobs_in.top_logprobs.extend(_rows([Row([], []), *scored.top]))


def _rows(rows: list[Row]) -> list[pb.TopLogProbs]:
    return [pb.TopLogProbs(values=row.values, token_ids=row.ids) for row in rows]


def write_batch(batch: Batch, first_event_id: int) -> common_pb2.KvEventBatch:
    message = common_pb2.KvEventBatch(
        sequence_number=batch.number, timestamp=time.time(), dp_rank=batch.rank
    )
    for event_id, event in enumerate(batch.events, first_event_id):
        entry = message.events.add(event_id=event_id)
        match event:
            case Stored(parent_key, keys, tokens, lora):
                if lora:
                    entry.stored.lora_name = lora
                if parent_key is not None:
                    entry.stored.parent_block_hash = parent_key
                size = len(tokens) // len(keys)
                for key, start in zip(keys, range(0, len(tokens), size), strict=True):
                    entry.stored.blocks.add(
                        block_hash=key, token_ids=tokens[start : start + size], block_size=size
                    )
            case Removed(keys):
                entry.removed.block_hashes.extend(keys)
            case Cleared():
                entry.cleared.SetInParent()
    return message
