"""Plain PyTorch in place of the compiled operators that only vLLM's CPU build has.

Each has its name in `vllm._cpu_ops`. They cover dense models without speculation.
"""

from itertools import pairwise

import torch


def _spans(slots, starts):
    """For each request of the batch: its slot in the request tables, and its tokens' range."""
    bounds = pairwise(starts[: len(slots) + 1].tolist())
    return [(slot, *span) for slot, span in zip(slots.tolist(), bounds, strict=True)]


def gather_block_table_cpu(table, output, slots, block_counts, _padded):
    for row, slot in enumerate(slots.tolist()):
        output[row, : block_counts[slot]] = table[slot, : block_counts[slot]]


def compute_slot_mapping_cpu(table, mapping, slots, starts, positions, block_size, _on, padding):
    mapping.fill_(padding)
    for slot, start, end in _spans(slots, starts):
        at = positions[start:end]
        mapping[start:end] = table[slot, at // block_size] * block_size + at % block_size


def prepare_prefill_inputs_cpu(input_ids, _next, slots, starts, tokens, prompt_lengths, computed):
    for slot, start, end in _spans(slots, starts):
        if computed[slot] < prompt_lengths[slot]:
            input_ids[start:end] = tokens[slot, computed[slot] :][: end - start]


def get_prompt_logprobs_token_ids_cpu(count, starts, slots, computed, tokens):
    following = torch.zeros(count, dtype=torch.int64)
    for slot, start, end in _spans(slots, starts):
        following[start:end] = tokens[slot, computed[slot] + 1 :][: end - start]
    return following


def prepare_pos_seq_lens_cpu(slots, starts, computed, positions, lengths):
    lengths.zero_()
    for row, (slot, start, end) in enumerate(_spans(slots, starts)):
        lengths[row] = computed[slot] + end - start
        positions[start:end] = torch.arange(computed[slot], lengths[row])


def prepare_mrope_positions_cpu(
    positions, prompts, shifts, slots, starts, prompt_lengths, computed
):
    axes = len(positions)
    for slot, start, end in _spans(slots, starts):
        at = computed[slot] + torch.arange(end - start)
        if computed[slot] < prompt_lengths[slot]:
            positions[:, start:end] = prompts[axes * slot : axes * (slot + 1), at]
        else:
            positions[:, start:end] = at + shifts[slot]


def combine_sampled_and_draft_tokens_cpu(
    input_ids, slots, last, starts, lengths, prompt_lengths, *_
):
    for row, (slot, _start, end) in enumerate(_spans(slots, starts)):
        if lengths[row] > prompt_lengths[slot]:
            input_ids[end - 1] = last[slot].item()
    return starts[1 : len(slots) + 1].long() - 1


def post_update_cpu(
    slots, computed, last, bins, sampled, counts, _rejected, starts, tokens, totals
):
    for row, (slot, start, end) in enumerate(_spans(slots, starts)):
        computed[slot] += end - start
        if counts[row]:
            last[slot] = tokens[slot, totals[slot]] = token = int(sampled[row, 0])
            totals[slot] += 1
            if bins is not None:
                bins[slot, token] += 1


def gumbel_sample_cpu(logits, slots, temperatures, seeds, positions, apply_temperature, *_):
    chosen = logits.argmax(-1)
    for row, slot in enumerate(slots.tolist()):
        if temperature := float(temperatures[slot]):
            seed = hash((int(seeds[slot]), int(positions[row]))) % 2**32
            odds = (logits[row] / (temperature if apply_temperature else 1)).softmax(-1)
            chosen[row] = odds.multinomial(1, generator=torch.Generator().manual_seed(seed))
    return chosen


def apply_logit_bias_cpu(logits, slots, positions, _count, _allowed, *tables):
    bias_counts, bias_ids, biases, least, stop_counts, _, stop_ids, _ = tables
    for row, slot in enumerate(slots.tolist()):
        count = bias_counts[slot]
        logits[row, bias_ids[slot, :count].long()] += biases[slot, :count]
        if positions[row] + 1 < least[slot]:
            logits[row, stop_ids[slot, : stop_counts[slot]].long()] = -torch.inf


def cpu_attn_get_scheduler_metadata(**_):
    return None


def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, mapping, *_, **__):
    rows, block_size = (mapping >= 0).nonzero()[:, 0], key_cache.shape[2]
    blocks, offsets = mapping[rows] // block_size, mapping[rows] % block_size
    key_cache[blocks, :, offsets] = key[rows]
    value_cache[blocks, :, offsets] = value[rows]


def cpu_attention_with_kv_cache(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_
):
    for row, start, end in _spans(torch.arange(len(seq_lens)), query_start_loc):
        length = int(seq_lens[row])
        blocks = block_table[row, : -(-length // key_cache.shape[2])]
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length]
            for cache in (key_cache, value_cache)
        )
        visible = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1), keys, values, visible, scale=scale, enable_gqa=True
        ).transpose(0, 1)
