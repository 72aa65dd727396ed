"""Small tokenizers written on the spot, so that most tests need no download."""

import json
from pathlib import Path

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
EOS_ID = 2
WORDS = (
    "the a of and to in is it that for on with as at by from this be or an Hello world "
    "one two three four five six seven eight nine ten red green blue STOP END cat dog user "
    "assistant system"
)
TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_tiny_model(folder, *, template=TEMPLATE, sentencepiece=False, extra_special=()):
    """A byte-level BPE, or a SentencePiece one with byte fallback. Returns the folder."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    parts = _sentencepiece_parts() if sentencepiece else _byte_level_parts()
    alphabet, space = parts.pop("alphabet"), parts.pop("space")
    vocab = {token: i for i, token in enumerate([*SPECIAL_TOKENS, *alphabet])}
    merges = []
    for word in [space + word for word in WORDS.split()] + WORDS.split():
        for end in range(2, len(word) + 1):
            if word[:end] not in vocab:
                vocab[word[:end]] = len(vocab)
                merges.append([word[: end - 1], word[end - 1]])
    for token in extra_special:
        vocab[token] = len(vocab)
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    files = {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [
                {"id": vocab[token], "content": token, "special": True, **flags}
                for token in [*SPECIAL_TOKENS, *extra_special]
            ],
            "model": {
                "type": "BPE",
                "vocab": vocab,
                "merges": merges,
                "byte_fallback": sentencepiece,
            },
            **parts,
        },
        "tokenizer_config.json": {
            "bos_token": "<|im_start|>",
            "eos_token": "<|im_end|>",
            "chat_template": template,
        },
        "config.json": {
            "vocab_size": len(vocab),
            "eos_token_id": EOS_ID,
            "max_position_embeddings": 8192,
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def _byte_level_parts():
    kept = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    moved = range(0x100, 0x100 + 256 - len(kept))
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    return {
        "alphabet": [chr(code) for code in [*kept, *moved]],
        "space": "Ġ",
        "pre_tokenizer": step,
        "decoder": step,
    }


def _sentencepiece_parts():
    return {
        "alphabet": [f"<0x{byte:02X}>" for byte in range(256)]
        + ["▁", *map(chr, range(0x21, 0x7F))],
        "space": "▁",
        "pre_tokenizer": {
            "type": "Metaspace",
            "replacement": "▁",
            "prepend_scheme": "first",
            "split": False,
        },
        "decoder": {
            "type": "Sequence",
            "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0},
            ],
        },
    }
