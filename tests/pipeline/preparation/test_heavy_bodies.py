"""Bodies that ask for much more work than their size suggests."""

import threading

from tests.support.clusters import CHAT
from tokenway_pipeline.base import limits
from tokenway_pipeline.preparation import samples

ONE_TOKEN = {"max_new_tokens": 1}


async def test_a_batch_reads_what_it_shares_once_and_off_the_loop(single, monkeypatch):
    threads = []
    for name in "read_sampling", "read_stops":

        def counted(*arguments, read=getattr(samples, name)):  # noqa: B008
            threads.append(threading.current_thread())
            return read(*arguments)

        monkeypatch.setattr(samples, name, counted)
    params = {"logit_bias": {"7": 1.5}, **ONE_TOKEN}
    body = {"input_ids": [[5]] * 130, "sampling_params": params}
    replies = await single.whole("/generate", body | {"return_logprob": [True, False] * 65})
    assert len(threads) == 2
    assert threading.current_thread() not in threads
    assert ["output_token_logprobs" in one["meta_info"] for one in replies] == [True, False] * 65
    assert all(sent.sampling_params.logit_bias == {"7": 1.5} for sent in single.worker.requests)


async def test_lists_that_each_sample_would_carry_are_bounded(single):
    async def ask(params, **fields):
        body = {"input_ids": [5], "sampling_params": ONE_TOKEN | params, **fields}
        return await single.post("/generate", body)

    custom = await ask({"custom_params": {"a": [[0]] * limits.MAX_CUSTOM_VALUES}})
    assert custom.error["param"] == "sampling_params.custom_params"
    scored = await ask({}, return_logprob=True, token_ids_logprob=[9] * 5000)
    assert scored.error["param"] == "token_ids_logprob"
    assert (await ask({"stop_token_ids": [9, 8] * 5000})).status == 200
    assert single.worker.requests[-1].sampling_params.stop_token_ids == [8, 9]


async def test_a_row_of_many_candidates_comes_in_smaller_messages(single):
    for top, interval in (20, 128), (256, 64):
        body = {"input_ids": [5], "return_logprob": True, "top_logprobs_num": top}
        await single.whole("/generate", body | {"sampling_params": ONE_TOKEN})
        assert single.worker.requests[-1].sampling_params.stream_interval == interval


async def test_a_long_relayed_body_is_compared_with_the_caches_like_a_short_one(start):
    cluster = await start(sim={"protocol": "http"}, count=2)
    messages = [{"role": "user", "content": "Hello ;base64,AAAA"}]
    messages.append({"role": "user", "content": "the cat " * 300})

    async def blocks_after(padding):
        await cluster.whole(CHAT, {"messages": messages, "max_tokens": 1, "user": "a" * padding})
        return {key for m in cluster.router.registry.members for key in m.worker.cache.blocks}

    assert await blocks_after(1) == await blocks_after(3_000_000) != set()
