import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.tiny_model import write_tiny_model
from tokenway_pipeline.model.files import ModelFileError
from tokenway_pipeline.model.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    return Tokenizer.load(write_tiny_model(tmp_path_factory.mktemp("sp"), sentencepiece=True))


@given(st.text())
def test_byte_level_pieces_join_to_the_text(tokenizer, text):
    ids = tokenizer.encode(text, add_special_tokens=False)
    assert b"".join(map(tokenizer.piece, ids)) == text.encode()


@given(st.text(st.characters(exclude_characters="▁", codec="utf-8")))
def test_sentencepiece_pieces_keep_the_leading_space(sentencepiece, text):
    ids = sentencepiece.encode("Hello" + text, add_special_tokens=False)
    assert b"".join(map(sentencepiece.piece, ids)) == b" Hello" + text.encode()


def test_an_id_in_the_padding_of_the_vocabulary_has_no_text(tokenizer):
    assert tokenizer.piece(tokenizer.size + 5) == b""


def test_truncation_and_padding_in_the_file_are_not_applied(tmp_path):
    path = write_tiny_model(tmp_path) / "tokenizer.json"
    content = json.loads(path.read_text())
    content["truncation"] = {
        "direction": "Right",
        "max_length": 2,
        "strategy": "LongestFirst",
        "stride": 0,
    }
    path.write_text(json.dumps(content))
    assert len(Tokenizer.load(tmp_path).encode("one two three four", add_special_tokens=True)) == 4


def test_eos_ids_come_from_every_file(tmp_path):
    write_tiny_model(tmp_path)
    (tmp_path / "config.json").write_text('{"eos_token_id": 7}')
    (tmp_path / "generation_config.json").write_text('\ufeff{"eos_token_id": [8, 9]}')
    assert Tokenizer.load(tmp_path).eos_ids == {2, 7, 8, 9}


def test_a_broken_file_is_named(tmp_path):
    (write_tiny_model(tmp_path) / "tokenizer.json").write_text("{")
    with pytest.raises(ModelFileError, match=r"tokenizer\.json"):
        Tokenizer.load(tmp_path)
