"""Compares greedy output and prompt logprobs from running routers with transformers'.

Run it with a Python that has torch and transformers; it imports nothing of Tokenway. With several
URLs, such as one for a single worker and one for a pair, it also compares them with each other.
"""

import argparse
import json
import sys
import urllib.error
import urllib.request
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

QUESTIONS = [
    "What is the capital of France?",
    "Write a Python function that reverses a string.",
    "Translate “good morning” into German, then into 日本語.",
    "Summarize this list. " + " ".join(f"Crate {i} holds {i * 7} apples." for i in range(30)),
]


class Result(NamedTuple):
    output_ids: list[int]
    prompt_logprobs: list[float]


def from_transformers(model: Any, prompt: list[int], max_new_tokens: int) -> Result:
    ids = torch.tensor([prompt])
    with torch.no_grad():
        logprobs = model(ids).logits[0, :-1].log_softmax(-1)
        generated = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=max_new_tokens,
            do_sample=False,
            repetition_penalty=1.0,
        )
    scored = logprobs.gather(1, ids[0, 1:, None])[:, 0]
    return Result(generated[0, len(prompt) :].tolist(), scored.tolist())


def from_router(url: str, prompt: list[int], max_new_tokens: int) -> Result:
    body = {
        "input_ids": prompt,
        "sampling_params": {
            "temperature": 0,
            "repetition_penalty": 1,
            "max_new_tokens": max_new_tokens,
        },
        "return_logprob": True,
        "logprob_start_len": 0,
    }
    request = urllib.request.Request(
        f"{url.rstrip('/')}/generate",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    try:
        with urllib.request.urlopen(request, timeout=600) as response:
            reply = json.load(response)
    except urllib.error.HTTPError as error:
        sys.exit(f"{url} answered {error.code}: {error.read().decode()}")
    except OSError as error:
        sys.exit(f"cannot reach {url}: {error}")
    entries = reply["meta_info"]["input_token_logprobs"][1:]
    return Result(reply["output_ids"], [entry[0] for entry in entries])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", action="append", required=True, help="a router; may be repeated")
    parser.add_argument("--model-path", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-new-tokens", type=int, default=32)
    parser.add_argument("--tolerance", type=float, default=1e-3, help="for one logprob")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model_path)
    model = AutoModelForCausalLM.from_pretrained(args.model_path, dtype=torch.float32)
    # On the CPU, torch's first pass can differ from its later ones by nearly the tolerance.
    from_transformers(model, tokenizer.encode(QUESTIONS[-1]), max_new_tokens=1)

    agreed = True
    print("| Router | Tokens in | Tokens out | Same ids | Largest logprob gap | Equals the first |")
    print("|---|---:|---:|---|---:|---|")
    for question in QUESTIONS:
        messages = [{"role": "user", "content": question}]
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        prompt = tokenizer.encode(text, add_special_tokens=False)
        expected = from_transformers(model, prompt, args.max_new_tokens)
        results = [from_router(url, prompt, args.max_new_tokens) for url in args.url]
        for url, result in zip(args.url, results, strict=True):
            pairs = zip(result.prompt_logprobs, expected.prompt_logprobs, strict=True)
            gap = max(abs(ours - theirs) for ours, theirs in pairs)
            same_ids, same_as_first = result.output_ids == expected.output_ids, result == results[0]
            agreed &= same_ids and same_as_first and gap <= args.tolerance
            cells = url, len(prompt), len(result.output_ids), same_ids, f"{gap:.1e}", same_as_first
            print("|", " | ".join(map(str, cells)), "|", flush=True)
    return 0 if agreed else 1


if __name__ == "__main__":
    sys.exit(main())
