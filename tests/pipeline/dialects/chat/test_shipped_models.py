"""Models that ship no tokenizer.json, or no Jinja template."""

import base64
import json
import logging
import sys

import pytest
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.base import SpecialTokens
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from tests.pipeline.dialects.chat.support import TOOLS, gist, prompt_for, reply_to, tokenizer_of
from tests.support.clusters import CHAT, HELLO, control
from tests.support.tiny_model import TEMPLATE, write_tiny_model
from tokenway.fleet.hub import locate
from tokenway.fleet.tokenizer_archive import unpack_tokenizer
from tokenway_pipeline.model.files import ModelFileError
from tokenway_pipeline.model.tokenizer import Tokenizer
from tokenway_worker.api.grpc.reports import archive_chunks

PIECES = [bytes([byte]) for byte in range(256)] + [b"He", b"ll", b"Hell", b"Hello", b"12", b"34"]
HELLO_ID = PIECES.index(b"Hello")
ENCODED = [base64.b64encode(piece).decode() for piece in PIECES]
CALL = {"name": "forecast", "arguments": '{"city": "Tromsø", "days": 2}'}


def loop(call_id="abcDEF123", **fields):
    call = {"id": call_id, "type": "function", "function": CALL}
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hello [INST]"},
        {"role": "assistant", "content": None, "tool_calls": [call], **fields},
        {"role": "tool", "tool_call_id": call_id, "content": "snow"},
    ]


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))
    return path.parent


def write_tiktoken(folder, name="tiktoken.model"):
    added = {
        len(PIECES) + 1: {"content": "<|im_start|>", "special": True},
        len(PIECES) + 4: {"content": "<|im_end|>", "special": True},
        len(PIECES) + 5: {"content": "<think>", "special": False},
    }
    config = {"added_tokens_decoder": added, "eos_token": "<|im_end|>", "chat_template": TEMPLATE}
    write_json(folder / "tokenizer_config.json", config)
    (folder / name).write_text("".join(f"{piece} {i}\n" for i, piece in enumerate(ENCODED)))
    return folder


def write_tekken(folder, version="v13"):
    names = [token.value for token in SpecialTokens]
    config = {
        "pattern": r" ?\w+|\s+(?!\S)|\s+|[^\w\s]+",
        "num_vocab_tokens": len(PIECES),
        "default_vocab_size": len(PIECES) + 100,
        "default_num_special_tokens": 100,
        "version": version,
    }
    vocab = [{"rank": i, "token_bytes": p, "token_str": None} for i, p in enumerate(ENCODED)]
    special = [{"rank": i, "token_str": name, "is_control": True} for i, name in enumerate(names)]
    content = {"config": config, "vocab": vocab, "special_tokens": special}
    return write_json(folder / "tekken.json", content)


def sent_ids(cluster):
    return cluster.worker.requests[-1].tokenized.input_ids[:]


async def test_a_tiktoken_model_chats(start, tmp_path):
    cluster = await start(model=write_tiktoken(tmp_path))
    assert await reply_to(cluster, "Hello 日本 é") == (None, "Hello 日本 é", [], "stop")
    begin, end = len(PIECES) + 1, len(PIECES) + 4
    assert sent_ids(cluster) == [begin, *b"user\n", HELLO_ID, end, 10, begin, *b"assistant\n"]
    tokenizer = tokenizer_of(cluster)
    assert tokenizer.decode([begin, end + 1, HELLO_ID], skip_special_tokens=True) == "<think>Hello"
    assert (tokenizer.size, tokenizer.piece(tokenizer.size)) == (len(PIECES) + 256, b"")
    spaces = tokenizer.encode(" " * 1_100_000 + "a", add_special_tokens=True)
    assert len(spaces) == 1_100_001


def test_a_models_code_gives_the_pattern_and_is_not_run(tmp_path):
    def ids(folder):
        return Tokenizer.load(folder).encode("1234", add_special_tokens=True)

    twelve, thirty_four = PIECES.index(b"12"), PIECES.index(b"34")
    assert ids(write_tiktoken(tmp_path / "kimi")) == [twelve, *b"34"]  # in threes
    other = write_tiktoken(tmp_path / "other", "other.tiktoken")
    with pytest.raises(ModelFileError, match="pat_str"):
        ids(other)
    for line, expected in [
        (r'PAT_STR = r"\d+|\D"', [twelve, thirty_four]),
        (r'class T: pat_str = "|".join([r"\d", r"\D"])', list(b"1234")),
    ]:
        (other / "tokenization_other.py").write_text(f"raise SystemExit\n{line}")
        assert ids(other) == expected
    write_json(other / "tokenizer_config.json", {"eos_token": "<end>"})
    with pytest.raises(ModelFileError, match=r"added_tokens_decoder.*<end>"):
        ids(other)


@pytest.mark.parametrize("version", ["v3", "v7", "v11", "v13"])
async def test_mistral_gets_the_ids_of_its_own_library(start, tmp_path, version):
    cluster = await start(model=write_tekken(tmp_path, version))
    library = MistralTokenizer.from_file(tmp_path / "tekken.json")

    def expected(messages, tools=None, **fields):
        request = ChatCompletionRequest.from_openai(messages, tools, **fields)
        return library.encode_chat_completion(request).tokens

    assert (await prompt_for(cluster, loop(), tools=TOOLS))[1] == ""
    assert sent_ids(cluster) == expected(loop(), TOOLS)
    answer = await cluster.post("/v1/tokenize", {"messages": loop(), "tools": TOOLS})
    assert json.loads(answer.text)["tokens"] == expected(loop(), TOOLS)

    reminded = [*loop(), {"role": "system", "content": "Go on."}]
    await prompt_for(cluster, reminded, tools=TOOLS)
    assert sent_ids(cluster) == expected(
        [*loop()[:3], loop()[3] | {"content": "snow\n\nGo on."}], TOOLS
    )
    prompt, _ = await prompt_for(cluster, loop("call_5e0c71aa93d2"), tools=TOOLS)
    assert "snow" in prompt and "5e0c71aa93d2" not in prompt

    begun = {"role": "assistant", "content": "Hello </s>"}
    await prompt_for(cluster, [*loop()[:2], begun], continue_final_message=True)
    assert sent_ids(cluster) == expected([*loop()[:2], begun], continue_final_message=True)

    # The library's own rendering of the call, read back.
    whole = expected(loop())
    calls, end = (
        tokenizer_of(cluster).encode(t, add_special_tokens=False)[0]
        for t in ("[TOOL_CALLS]", "</s>")
    )
    script = whole[whole.index(calls) : whole.index(end)]
    reply = await cluster.whole(CHAT, {"messages": HELLO, "tools": TOOLS, **control(script=script)})
    assert gist(reply["choices"][0]) == (None, "", [tuple(CALL.values())], "tool_calls")


async def test_mistral_thinks_in_its_own_tokens_and_completes_plain_text(start, tmp_path):
    cluster = await start(model=write_tekken(tmp_path))
    assert "[THINK]Hm.[/THINK][TOOL_CALLS]" in (await prompt_for(cluster, loop(reasoning="Hm.")))[0]
    assert await reply_to(cluster, "[THINK]Hm.[/THINK]Yes.") == ("Hm.", "Yes.", [], "stop")
    ids = tokenizer_of(cluster).encode("Hello</s>", add_special_tokens=True)
    assert ids == [1, *(100 + i for i in (HELLO_ID, *b"</s>"))]


async def test_a_jinja_template_beside_a_tokenizer_json_is_kept(start, tmp_path):
    cluster = await start(model=write_tekken(write_tiny_model(tmp_path)))
    assert (await prompt_for(cluster))[0].startswith("<|im_start|>user\nHello")


def dsml(block):
    return (
        f'\n\n<｜DSML｜{block}>\n<｜DSML｜invoke name="forecast">\n'
        '<｜DSML｜parameter name="city" string="true">Tromsø</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="days" string="false">2</｜DSML｜parameter>\n'
        f"</｜DSML｜invoke>\n</｜DSML｜{block}>"
    )


@pytest.mark.parametrize(
    ("model_type", "block", "result"),
    [
        (
            "deepseek_v32",
            "function_calls",
            "\n\n<function_results>\n<result>snow\n\nGo on.</result>\n</function_results>\n\n",
        ),
        (
            "deepseek_v4",
            "tool_calls",
            "<｜User｜><tool_result>snow\n\nGo on.</tool_result><｜Assistant｜>",
        ),
    ],
)
async def test_deepseek_gets_a_built_in_template(start, tmp_path, model_type, block, result):
    write_tiny_model(tmp_path, template=None)
    config = json.loads((tmp_path / "config.json").read_text())
    cluster = await start(
        model=write_json(tmp_path / "config.json", config | {"model_type": model_type})
    )
    messages = [*loop(reasoning="Hm."), {"role": "system", "content": "Go on."}]
    thinking = {
        "tools": TOOLS,
        "chat_template_kwargs": {"thinking": True, "reasoning_effort": "low"},
    }
    prompt, _ = await prompt_for(cluster, messages, **thinking)
    assert prompt.startswith("<｜begin▁of▁sentence｜>Be brief.\n\n## Tools\n")
    assert "\n".join(json.dumps(tool["function"]) for tool in TOOLS) in prompt
    assert prompt.endswith(
        f"<｜User｜>Hello [INST]<｜Assistant｜><think>Hm.</think>{dsml(block)}"
        f"<｜end▁of▁sentence｜>{result}<think>"
    )
    reply = await reply_to(cluster, f"Hm.</think>{dsml(block)}", **thinking)
    assert reply == ("Hm.", "", [tuple(CALL.values())], "tool_calls")
    plain, _ = await prompt_for(cluster, reasoning_effort="none")
    assert plain == "<｜begin▁of▁sentence｜><｜User｜>Hello<｜Assistant｜></think>"


@pytest.mark.parametrize(
    ("template", "has_tekken", "cause"),
    [
        (None, False, "it has no chat template"),
        ("{{ 'a' + functions }}", False, "'functions' is undefined"),
        (None, True, "pip install '.[mistral]'"),
    ],
)
async def test_a_model_that_cannot_chat_says_so(
    start, tmp_path, caplog, monkeypatch, template, has_tekken, cause
):
    monkeypatch.setitem(sys.modules, "mistral_common.tokens.tokenizers.mistral", None)
    write_tiny_model(tmp_path, template=template)
    if has_tekken:
        write_tekken(tmp_path)
    with caplog.at_level(logging.WARNING):
        await start(model=tmp_path)
        [said] = (line for line in caplog.messages if "cannot chat" in line)
        assert cause in said and "--chat-template" in said
        caplog.clear()
        cluster = await start(model=tmp_path, chat_template="deepseek-v3.2")
    assert "cannot chat" not in caplog.text
    assert "<｜User｜>Hello" in (await prompt_for(cluster))[0]


@pytest.mark.parametrize(
    ("write", "file", "module", "extra"),
    [
        (write_tiktoken, "tiktoken.model", "tiktoken", "tiktoken"),
        (write_tekken, "tekken.json", "mistral_common.tokens.tokenizers.mistral", "mistral"),
    ],
)
def test_the_files_travel_and_their_faults_are_named(
    tmp_path, monkeypatch, write, file, module, extra
):
    folder = write(tmp_path / "model")
    assert locate(str(folder / file)) == folder
    unpack_tokenizer(b"".join(chunk.data for chunk in archive_chunks(folder)), tmp_path / "sent")
    assert Tokenizer.load(tmp_path / "sent").size > len(PIECES)
    (folder / file).write_text("{}")
    with pytest.raises(ModelFileError, match=file):
        Tokenizer.load(folder)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModelFileError, match=rf"pip install '\.\[{extra}\]'"):
        Tokenizer.load(folder)


@pytest.mark.parametrize("write", [write_tiktoken, write_tekken])
def test_the_hubs_cache_serves_these_files_offline(tmp_path, monkeypatch, write):
    repository = tmp_path / "models--maker--model"
    for part in ("refs", "snapshots"):
        (repository / part).mkdir(parents=True)
    (repository / "refs/main").write_text("0" * 40)
    snapshot = write(repository / "snapshots" / ("0" * 40))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.snapshot_download", None)
    assert locate("maker/model") == snapshot
