"""The relay searches a reply's bytes without parsing them. A real parser says what it must find."""

import base64
import json
from contextlib import suppress
from types import SimpleNamespace

from tests.support.fuzzing import cut, damage, fuzz
from tokenway_pipeline.base.errors import WorkerError
from tokenway_pipeline.dialects import DIALECTS
from tokenway_pipeline.relay.checks import token_counts
from tokenway_pipeline.relay.cutting import PieceCutter
from tokenway_pipeline.relay.documents import has_opened
from tokenway_pipeline.relay.editor import Editor
from tokenway_pipeline.relay.events import EventCutter, split_events
from tokenway_pipeline.relay.tensors import TensorShelf

RULES = DIALECTS["/generate"].relay
ENGINE_ID, CLIENT_ID = "0123456789abcdef" * 2, 'my "é"'
# What a model could write to mislead a search.
WORDS = [
    *'",:{}[]\\\né😀',
    f'"id": "{ENGINE_ID}"',
    '"prompt_tokens": 9',
    '"routed_experts": "',
    '"output_store_ref": {',
    '"type": "abort"',
    "data: [DONE]\n\n",
    "a" * 500,
    "b" * 4000,
]
STYLES = [{}, {"separators": (",", ":")}, {"separators": (" , ", " : ")}, {"indent": 2}]


def shuffled(fields, random):
    return dict(random.sample(list(fields.items()), len(fields)))


def sample(random):
    meta = {
        f"{kind}_tokens": random.randrange(10**6) for kind in ("prompt", "cached", "completion")
    }
    meta |= {"id": ENGINE_ID, "finish_reason": {"type": "length"}}
    rows = base64.b64encode(random.randbytes(random.choice([0, 4, 380, 3100, 9000]))).decode()
    meta["routed_experts"] = random.choice([rows, rows, rows, None])
    if random.random() < 0.3:
        reference = {"id": ENGINE_ID, "path": "}", "fields": {"rows": {"shape": [1, 2]}}}
        meta["output_store_ref"] = shuffled(reference, random)
    fields = {
        "text": "".join(random.choices(WORDS, k=random.randrange(8))),
        "output_ids": [7] * random.choice([0, 3, 2000]),
        "meta_info": shuffled(meta, random),
    }
    return shuffled(fields, random)


def through(cutter, data, random):
    pieces = [cutter.feed(piece) for piece in cut(data, random, most=random.choice([2, 60]))]
    pieces = [piece for piece in [*pieces, cutter.flush()] if piece]
    assert b"".join(pieces) == data
    return pieces


def search(pieces, count):
    """The reply as the client gets it, its token counts, and the outputs that it lacks."""
    job = SimpleNamespace(rules=RULES, count=count, outputs={"routed_experts"})
    reply = SimpleNamespace(is_strict=False, is_stream=False)
    editor, shelf = Editor(job, reply, {CLIENT_ID: ENGINE_ID}, pair=False), TensorShelf()
    pieces = [editor.restore_ids(piece) for piece in pieces]
    for piece in pieces:
        editor.output_search.scan(piece)
    counts, missing = token_counts(RULES, pieces), editor.output_search.faults()
    return b"".join(shelf.restore(shelf.lift(pieces))), counts, missing


def test_fuzz_a_whole_reply():
    def check(random):
        samples = [sample(random) for _ in range(random.randint(1, 3))]
        text = json.dumps(samples, ensure_ascii=random.random() < 0.5, **random.choice(STYLES))
        data = text.replace("/", random.choice(["/", "\\/"])).encode()
        passed_on, counts, missing = search(through(PieceCutter(), data, random), len(samples))
        metas = [each["meta_info"] for each in samples]
        kinds = ("prompt", "cached", "completion")
        assert counts == [sum(meta[f"{kind}_tokens"] for meta in metas) for kind in kinds]
        assert bool(missing) == any(meta["routed_experts"] is None for meta in metas)
        for meta in metas:
            meta["id"] = CLIENT_ID
        assert json.loads(passed_on) == samples
        with suppress(WorkerError):
            search(through(PieceCutter(), damage(data, random), random), len(samples))

    fuzz(check, rounds=300)


def test_fuzz_a_stream():
    def check(random):
        samples = [sample(random) for _ in range(random.randint(1, 3))]
        end = random.choice(["\n", "\r", "\r\n"])
        texts = [json.dumps(each, **random.choice(STYLES[:3])) for each in samples]
        lines = [random.choice(["data: ", "data:", f": hi{end}data: "]) + text for text in texts]
        data = "".join(line + 2 * end for line in lines).encode()
        pieces = through(EventCutter(), data, random)
        payloads = [payload for piece in pieces for _, payload in split_events(piece) if payload]
        assert [json.loads(payload) for payload in payloads] == samples
        for piece in through(EventCutter(), damage(data, random), random):
            assert b"".join(event for event, _ in split_events(piece)) == piece
            with suppress(WorkerError):
                has_opened(RULES, piece)

    fuzz(check, rounds=200)
