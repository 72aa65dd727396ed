"""A text that is put together from kept pieces has exactly the tokenizer's ids."""

import json
import random
import string
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.pipeline.dialects.chat.test_shipped_models import write_tekken, write_tiktoken
from tests.support.fuzzing import fuzz
from tests.support.tiny_model import TEMPLATE, WORDS, write_tiny_model
from tokenway_pipeline.model.tokenizer import Tokenizer, kept_ids
from tokenway_pipeline.model.tokenizer.kept_ids import Recurring
from tokenway_pipeline.model.tokenizer.tokenizer_json import JsonVocabulary

# Many contain, begin or end another, or can overlap themselves.
NAMES = [
    *("<a>", "<a>>", "<<a>", "a>", "<a", "><", "<b>", "x<b>y", "b>c", "<c>", "<C>", "[d]", "[d]["),
    *("|e|", "ff", " <g>", "<h> ", "\n\n", "  ", "<é>", "<｜i▁j｜>", "cat", "Hello", "<k l>"),
]
FILLERS = [*WORDS.split()[18:26], *" \n\t<>|[]_a1.▁é\u0301\u00a0ﬁΣ日😀", "  ", "\r\n", "'s", "123"]
FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
TO_BARS = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
LLAMA_2 = [{"type": "Prepend", "prepend": "▁"}, TO_BARS]
STRIP = {"type": "Strip", "strip_left": True, "strip_right": True}
BERT = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None, "lowercase": True}
CHAT = Recurring(TEMPLATE)


def metaspace(scheme, split=False):
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}


def byte_level(prefix):
    step = {"type": "ByteLevel", "trim_offsets": True, "use_regex": True}
    return step | {"add_prefix_space": prefix}


def word_piece(_):
    letters = string.ascii_lowercase
    tokens = ["[UNK]", *letters, *(f"##{each}" for each in letters), *"<>|[].", "hello", "##ll"]
    vocab = {token: at for at, token in enumerate(tokens)}
    limits = {"continuing_subword_prefix": "##", "max_input_chars_per_word": 12}
    return {"type": "WordPiece", "unk_token": "[UNK]", "vocab": vocab, **limits}


def unigram(bpe):
    vocab = [[token, -1 - 1 / len(token)] for token in bpe["vocab"]]
    return {"type": "Unigram", "unk_id": 0, "vocab": vocab, "byte_fallback": False}


# Whether it starts from SentencePiece's vocabulary, the normalizer, the pre-tokenizer, the model.
KINDS = {
    "byte-level": (False, None, byte_level(False), dict),
    "byte-level, NFC": (False, {"type": "NFC"}, byte_level(False), dict),
    "byte-level, prefix space": (False, None, byte_level(True), dict),
    "metaspace first": (True, None, metaspace("first"), dict),
    "metaspace first, stripped": (True, STRIP, metaspace("first", True), dict),
    "metaspace always": (True, {"type": "NFKC"}, metaspace("always", True), dict),
    "metaspace never": (True, {"type": "Lowercase"}, metaspace("never"), dict),
    "prepended": (True, {"type": "Sequence", "normalizers": LLAMA_2}, None, dict),
    "unigram": (True, {"type": "NFKC"}, metaspace("first", True), unigram),
    "wordpiece": (
        False,
        BERT | {"type": "BertNormalizer"},
        {"type": "BertPreTokenizer"},
        word_piece,
    ),
}


def random_tokenizer(folder, kind, draw):
    sentencepiece, normalizer, pre_tokenizer, make_model = KINDS[kind]
    path = write_tiny_model(folder, sentencepiece=sentencepiece) / "tokenizer.json"
    content = json.loads(path.read_text())
    content |= {"normalizer": normalizer, "pre_tokenizer": pre_tokenizer, "added_tokens": []}
    path.write_text(json.dumps(content | {"model": make_model(content["model"])}))
    # One of only spaces has nothing left to match once it is normalized or stripped.
    added = [
        {"content": name, **{flag: bool(name.strip()) and draw.random() < 0.3 for flag in FLAGS}}
        for name in draw.sample(NAMES, draw.randint(2, 9))
    ]
    listed = dict(enumerate(added, 1000))
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": listed}))
    return Tokenizer.load(folder)


def kept(tokenizer, text, recurring=CHAT):
    return tokenizer.encode_packed(text, add_special_tokens=False, recurring=recurring).tolist()


def plain(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def compare_growing_texts(tokenizer, names, draw):
    """Gives how many pieces were kept."""
    recurring = Recurring(" ".join(names))
    for _ in range(8):
        text = ""
        for _ in range(5):
            text += "".join(draw.choice(draw.choice([names, FILLERS, NAMES])) for _ in range(6))
            assert kept(tokenizer, text, recurring) == plain(tokenizer, text), (text, names)
    return len(tokenizer._kept._pieces._entries)


@pytest.fixture
def cut_everywhere(monkeypatch):
    monkeypatch.setattr(kept_ids, "SHORTEST_PIECE_CHARS", 1)


@pytest.mark.parametrize("kind", KINDS)
def test_fuzz_any_tokenizer_json(tmp_path, cut_everywhere, kind):
    pieces = []

    def check(draw):
        tokenizer = random_tokenizer(tmp_path, kind, draw)
        pieces.append(compare_growing_texts(tokenizer, [*tokenizer.added_tokens.values()], draw))

    fuzz(check, rounds=20)
    assert sum(pieces) > 300


@pytest.mark.parametrize("write", [write_tiktoken, write_tekken])
def test_fuzz_tiktoken_and_tekken(tmp_path, cut_everywhere, write):
    pieces = []

    def check(draw):
        write(tmp_path)
        names = ["[INST]", "[/INST]", "</s>", "[TOOL_CALLS]"]
        if write is write_tiktoken:
            names = draw.sample(NAMES, 8)
            listed = {at: {"content": name} for at, name in enumerate(names, 1000)}
            config = json.dumps({"added_tokens_decoder": listed})
            (tmp_path / "tokenizer_config.json").write_text(config)
        pieces.append(compare_growing_texts(Tokenizer.load(tmp_path), names, draw))

    fuzz(check, rounds=10)
    assert sum(pieces) > 300


def test_tiktoken_splits_a_long_run_where_it_would_in_the_whole_text(tmp_path):
    tokenizer = Tokenizer.load(write_tiktoken(tmp_path))
    for lead in range(5):
        text = "a " * 7000 + "a" * lead + ("Hello" * 200 + "<|im_end|>") * 26
        assert kept(tokenizer, text) == plain(tokenizer, text)


def turn(number):
    return f"<|im_start|>user\n{number} {'the cat ' * 100}<|im_end|>\n"


@pytest.fixture
def encoded(monkeypatch):
    """The texts that reach the library."""
    texts, encode = [], JsonVocabulary.encode

    def noting(self, text, add_special_tokens):
        texts.append(text)
        return encode(self, text, add_special_tokens)

    monkeypatch.setattr(JsonVocabulary, "encode", noting)
    return texts


def test_only_what_is_new_is_encoded_and_nothing_is_shared_between_salts(tmp_path, encoded):
    tokenizer = Tokenizer.load(write_tiny_model(tmp_path))
    history = "".join(map(turn, range(10)))
    kept(tokenizer, history)
    encoded.clear()
    kept(tokenizer, history + turn(10))
    assert encoded == ["<|im_end|>\n" + turn(10).rstrip()]
    kept(tokenizer, history, Recurring(TEMPLATE, "another salt"))
    assert sum(map(len, encoded)) > len(history)


def test_a_model_that_is_loaded_again_has_its_own_ids(tmp_path):
    text = turn(1) + turn(2)
    before = kept(Tokenizer.load(write_tiny_model(tmp_path)), text)
    changed = Tokenizer.load(write_tiny_model(tmp_path, sentencepiece=True))
    assert kept(changed, text) == plain(changed, text) != before


def test_the_tokenizers_own_start_is_not_repeated(tmp_path):
    tokenizer, text = Tokenizer.load(write_tekken(tmp_path)), f"[INST]{'Hello ' * 200}" * 3
    ids = tokenizer.encode_packed(text, add_special_tokens=True, recurring=Recurring("[INST]"))
    assert ids.tolist() == tokenizer.encode(text, add_special_tokens=True)


@pytest.mark.parametrize("filler", ["the cat ", "日本語😀"])
def test_memory_is_bounded(tmp_path, monkeypatch, filler):
    monkeypatch.setattr(kept_ids, "MOST_BYTES", most := 500_000)
    tokenizer = Tokenizer.load(write_tiny_model(tmp_path))
    kept(tokenizer, turn(0) * 2)
    tracemalloc.start()
    try:
        for number in range(400):
            kept(tokenizer, f"<|im_start|>{number}{filler * 130}<|im_end|>")
        kept(tokenizer, filler * 20_000)  # too large to keep, so it pushes nothing out
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 0.8 * most < held < most


def test_threads_share_a_cache_that_is_always_full(tmp_path, monkeypatch):
    monkeypatch.setattr(kept_ids, "MOST_BYTES", 30_000)
    tokenizer, draw = Tokenizer.load(write_tiny_model(tmp_path)), random.Random(0)
    texts = ["".join(map(turn, draw.choices(range(20), k=4))) for _ in range(100)]
    with ThreadPoolExecutor(4) as threads:
        got = list(threads.map(lambda text: kept(tokenizer, text), texts))
    assert got == [plain(tokenizer, text) for text in texts]
