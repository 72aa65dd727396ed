"""Loads each tokenizer, with the files beside it, once."""

import asyncio
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenway.config import RouterConfig
from tokenway.hub import ModelNotFoundError, locate
from tokenway.options import ConfigError
from tokenway_pipeline.chat_template import ChatTemplate
from tokenway_pipeline.model_files import ModelFileError, read_config, read_text
from tokenway_pipeline.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class ModelFiles:
    tokenizer: Tokenizer
    chat_template: ChatTemplate | None
    config: dict[str, Any]


class ModelFileCache:
    def __init__(self, config: RouterConfig) -> None:
        self._override = config.tokenizer_path or config.model_path
        self._override_flag = "--tokenizer-path" if config.tokenizer_path else "--model-path"
        self._template = _read_template(config.chat_template) if config.chat_template else None
        self._loading: dict[str, asyncio.Task[ModelFiles]] = {}

    async def check_flags(self) -> None:
        """A wrong path fails the start, and not the first request."""
        if self._override:
            try:
                await self.get(self._override)
            except ModelFileError as error:
                raise ConfigError(f"{self._override_flag}: {error}") from None

    async def get(self, reported_path: str) -> ModelFiles:
        path = self._override or reported_path
        if path not in self._loading:
            self._loading[path] = asyncio.create_task(asyncio.to_thread(self._load, path))
        try:
            return await asyncio.shield(self._loading[path])
        except ModelFileError:
            self._loading.pop(path, None)
            raise

    def _load(self, path: str) -> ModelFiles:
        try:
            folder = locate(path)
        except ModelNotFoundError as error:
            raise ModelFileError(str(error)) from None
        tokenizer = Tokenizer.load(folder)
        if self._template is None:
            template = ChatTemplate.find(folder, tokenizer.named_tokens)
        else:
            template = ChatTemplate(self._template, tokenizer.named_tokens)
        return ModelFiles(tokenizer, template, read_config(folder))


def _read_template(path: str) -> str:
    try:
        source = read_text(Path(path))
        ChatTemplate(source, {})
    except ModelFileError as error:
        raise ConfigError(f"--chat-template: {error}") from None
    return source
