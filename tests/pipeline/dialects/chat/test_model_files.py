"""Where the template, the tokenizer and the formats come from."""

import io
import json
import logging
import zipfile

import pytest

from tests.pipeline.dialects.chat.support import TEMPLATE, TOOLS, prompt_for
from tests.support.simulators import simulator, until
from tests.support.tiny_model import write_tiny_model
from tokenway.backends.grpc import smg_adapter
from tokenway.config.options import ConfigError
from tokenway.fleet import tokenizer_archive
from tokenway_pipeline.fleet import Role
from tokenway_pipeline.model.files import ModelFileError
from tokenway_pipeline.model.tokenizer import Tokenizer
from tokenway_worker.api.grpc import servicer

NAMED = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]


@pytest.mark.parametrize(
    ("in_config", "files", "plain", "with_tools"),
    [
        (NAMED, {}, "plain", "tools"),
        ("old", {"chat_template.jinja": "new"}, "new", "new"),
        ("plain", {"additional_chat_templates/tool_use.jinja": "tools"}, "plain", "tools"),
        (None, {"chat_template.json": '{"chat_template": "json"}'}, "json", "json"),
    ],
)
async def test_templates_are_found(start, tmp_path, in_config, files, plain, with_tools):
    write_tiny_model(tmp_path, template=in_config)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    cluster = await start(model=tmp_path)
    assert (await prompt_for(cluster))[0] == plain
    assert (await prompt_for(cluster, tools=TOOLS))[0] == with_tools


async def test_the_flag_takes_json_too(start, tmp_path):
    path = tmp_path / "template.json"
    path.write_text(json.dumps({"chat_template": NAMED}))
    assert (await prompt_for(await start(chat_template=str(path)), tools=TOOLS))[0] == "tools"
    for content in ("{}", '{"chat_template": [1]}', '{"chat_template": "{% if"}'):
        path.write_text(content)
        with pytest.raises(ConfigError, match=r"^--chat-template: "):
            await start(chat_template=str(path))


async def test_formats_are_logged_and_unknown_names_fail(start, agent_model, caplog):
    with caplog.at_level(logging.INFO):
        await start(model=agent_model)
    assert "tool-call format qwen, reasoning format qwen3" in caplog.text
    with pytest.raises(ConfigError, match=r"--tool-call-parser: 'gwen'.*glm47_moe"):
        await start(tool_call_parser="gwen")
    with pytest.raises(ConfigError, match=r"--reasoning-parser: 'gwen'.*deepseek-r1"):
        await start(reasoning_parser="gwen")


def test_a_token_that_only_the_config_lists(tmp_path):
    size = Tokenizer.load(write_tiny_model(tmp_path)).size
    listed = {size + 1: {"content": "<b>", "special": True}, size: {"content": "<a>"}}
    listed[2] = {"content": "<|im_end|>", "special": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": listed}))
    tokenizer = Tokenizer.load(tmp_path)
    ids = tokenizer.encode("<a><b><|im_end|>", add_special_tokens=False)
    assert ids == [size, size + 1, 2]
    assert tokenizer.decode(ids, skip_special_tokens=True) == "<a>"


@pytest.fixture
async def join_from_afar(start, tmp_path):
    """Adds a worker that reports a folder which the router cannot see."""
    (link := tmp_path / "link").symlink_to(write_tiny_model(tmp_path / "real", template=TEMPLATE))
    async with simulator(link) as worker:
        card = worker._serving.worker.engine.card
        object.__setattr__(card, "tokenizer_folder", link.resolve())
        link.unlink()

        async def join():
            cluster = await start(count=0)
            cluster.workers.append(worker)
            member = cluster.router.registry.add(worker.url, Role.REGULAR, None)
            await until(lambda: member.problem != "not reached yet")
            return cluster, member.problem

        yield join


async def test_the_worker_sends_a_tokenizer_that_is_not_here(join_from_afar):
    cluster, problem = await join_from_afar()
    assert problem is None
    assert (await prompt_for(cluster, tools=TOOLS))[0].startswith("Tools: ")


async def test_a_damaged_or_huge_archive_is_not_used(join_from_afar, monkeypatch):
    chunks_of = servicer.archive_chunks

    def damaged(folder):
        chunks = chunks_of(folder)
        chunks[0].data += b"!"
        return chunks

    monkeypatch.setattr(servicer, "archive_chunks", damaged)
    assert "sha256" in (await join_from_afar())[1]
    monkeypatch.setattr(smg_adapter, "MAX_ARCHIVE_BYTES", 100)
    assert "more than 100 bytes" in (await join_from_afar())[1]


def test_only_known_names_are_unpacked_and_only_so_much(tmp_path, monkeypatch):
    known = ["additional_chat_templates/tool_use.jinja", "tokenizer.json"]
    others = ["../tokenizer.json", "additional_chat_templates/../../a.jinja", "model.py"]
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in known + others:
            archive.writestr(name, "0123456789")
    tokenizer_archive.unpack_tokenizer(buffer.getvalue(), tmp_path / "out")
    files = sorted(path for path in tmp_path.rglob("*") if path.is_file())
    assert files == [tmp_path / "out" / name for name in known]
    monkeypatch.setattr(tokenizer_archive, "MAX_UNPACKED_BYTES", 19)
    for data, cause in [(buffer.getvalue(), "over 19 bytes"), (b"no archive", "not a zip")]:
        with pytest.raises(ModelFileError, match=cause):
            tokenizer_archive.unpack_tokenizer(data, tmp_path / "again")
