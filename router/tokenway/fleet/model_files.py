"""Loads each tokenizer, with the files beside it, once, and again for a model's own settings."""

import asyncio
import logging
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tokenway.backends.adapter import Adapter, TokenizerSource
from tokenway.config import RouterConfig
from tokenway.config.models import Choice, Choices
from tokenway.config.options import ConfigError, did_you_mean
from tokenway.fleet.hub import ModelNotFoundError, locate
from tokenway.fleet.tokenizer_archive import unpack_tokenizer
from tokenway_pipeline.base.errors import FieldError
from tokenway_pipeline.model.chat_template import ChatTemplate
from tokenway_pipeline.model.chat_template.discovery import BUILT_IN, Sources, read_sources
from tokenway_pipeline.model.files import MissingExtraError, ModelFileError, read_config, read_json
from tokenway_pipeline.model.formats import REASONING_PARSER_NAMES, TOOL_PARSER_NAMES, ModelFormats
from tokenway_pipeline.model.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class ModelFiles:
    tokenizer: Tokenizer
    chat_template: ChatTemplate | None
    formats: ModelFormats
    config: dict[str, Any]
    generation_config: dict[str, Any]


class ModelFileCache:
    def __init__(self, config: RouterConfig) -> None:
        self._default = _Loader(config.default_choices())
        self._by_model = {name: _Loader(own) for name, own in config.choices_by_model().items()}

    async def check_flags(self) -> None:
        """A wrong path fails the start, and not the first request."""
        for loader in self._default, *self._by_model.values():
            await loader.check()

    async def get(
        self, model: str, reported_path: str, adapter: Adapter | None = None
    ) -> ModelFiles:
        return await self._by_model.get(model, self._default).get(reported_path, adapter)


class _Loader:
    def __init__(self, choices: Choices) -> None:
        self._override = choices.get("tokenizer_path")
        self._template = _read_template(choices.get("chat_template"))
        self._tool_format = _known(choices.get("tool_call_parser"), TOOL_PARSER_NAMES)
        self._reasoning_format = _known(choices.get("reasoning_parser"), REASONING_PARSER_NAMES)
        self._loading: dict[str, asyncio.Task[ModelFiles]] = {}

    async def check(self) -> None:
        if self._override:
            try:
                await self.get(self._override.value)
            except ModelFileError as error:
                raise ConfigError(f"{self._override.origin}: {error}") from None

    async def get(self, reported_path: str, adapter: Adapter | None = None) -> ModelFiles:
        path = self._override.value if self._override else reported_path
        if path not in self._loading:
            self._loading[path] = asyncio.create_task(self._obtain(path, adapter))
        try:
            return await asyncio.shield(self._loading[path])
        except ModelFileError:
            self._loading.pop(path, None)
            raise

    async def _obtain(self, path: str, adapter: Adapter | None) -> ModelFiles:
        try:
            folder = await asyncio.to_thread(locate, path)
        except ModelNotFoundError as absence:
            if not isinstance(adapter, TokenizerSource):
                raise ModelFileError(str(absence)) from None
            try:
                archive = await adapter.tokenizer_archive()
                files = await asyncio.to_thread(self._load_archive, path, archive)
            except ModelFileError as error:
                raise ModelFileError(f"{absence}, and {error}") from None
            logger.info("%s is not on this host, so a worker sent its tokenizer", path)
        else:
            files = await asyncio.to_thread(self._load, path, folder)
        tools, reasoning = (
            f.name if f else "none" for f in (files.formats.tools, files.formats.reasoning)
        )
        logger.info("%s: tool-call format %s, reasoning format %s", path, tools, reasoning)
        if fault := files.formats.fault:
            logger.warning("%s: the chat template's own turn does not parse back: %s", path, fault)
        return files

    def _load_archive(self, name: str, archive: bytes) -> ModelFiles:
        with TemporaryDirectory(prefix="tokenway-") as folder:
            unpack_tokenizer(archive, Path(folder))
            return self._load(name, Path(folder))

    def _load(self, name: str, folder: Path) -> ModelFiles:
        tokenizer = Tokenizer.load(folder)
        template = self._find_template(name, folder, tokenizer)
        stop_tokens = [text for i, text in tokenizer.added_tokens.items() if i in tokenizer.eos_ids]
        formats = ModelFormats.of(template, self._tool_format, self._reasoning_format, stop_tokens)
        generation = read_json(folder / "generation_config.json")
        return ModelFiles(tokenizer, template, formats, read_config(folder), generation)

    def _find_template(self, name: str, folder: Path, tokenizer: Tokenizer) -> ChatTemplate | None:
        """A model that cannot chat still serves the other routes, so that is only a warning."""
        template, problem = None, "it has no chat template"
        try:
            if self._template:
                template = ChatTemplate.of(self._template, tokenizer.named_tokens)
            else:
                template = ChatTemplate.find(folder, tokenizer.named_tokens)
            if template:
                template.render(template.fit([{"role": "user", "content": "a"}], has_tools=False))
                return template
        except MissingExtraError as error:
            problem = str(error)
        except FieldError as error:
            problem = f"even a plain chat fails ({error})"
        logger.warning(
            "%s cannot chat: %s. Start the router with --chat-template FILE, or with one of its "
            "own templates: %s",
            name,
            problem,
            ", ".join(BUILT_IN),
        )
        return template


def _read_template(choice: Choice | None) -> Sources | None:
    if choice is None:
        return None
    try:
        sources = read_sources(Path(choice.value))
        ChatTemplate.of(sources, {})
    except ModelFileError as error:
        raise ConfigError(f"{choice.origin}: {error}") from None
    return sources


def _known(choice: Choice | None, names: Collection[str]) -> str | None:
    if choice is None:
        return None
    if (name := choice.value) not in names:
        raise ConfigError(
            f"{choice.origin}: {name!r} is unknown; these are known: {', '.join(sorted(names))}"
            + did_you_mean(name, names)
        )
    return name
