"""The names that a model goes by, and how its prompts are written and its output is read."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tokenway.config.options import ConfigError, did_you_mean, json_mapping, option
from tokenway.config.sources.raw import Section, plain_name

MODEL = "Model"
_FOR_EACH_MODEL = ("tokenizer_path", "chat_template", "tool_call_parser", "reasoning_parser")
_AUTOMATIC = "auto"


@dataclass(frozen=True, slots=True)
class Choice:
    value: str
    origin: str  # begins a message about it


# By setting. One that is missing is found out from the model's files.
Choices = Mapping[str, Choice]


class _AddAliases(argparse.Action):
    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: str | Sequence[Any] | None,
        option_string: str | None = None,
    ) -> None:
        aliases = dict(getattr(namespace, self.dest))
        for text in values or ():
            alias, _, model = map(str.strip, text.partition("="))
            if not alias or not model:
                raise argparse.ArgumentError(self, f"takes NAME=MODEL, not {text!r}")
            if aliases.setdefault(alias, model) != model:
                both = f"{aliases[alias]!r} and {model!r}"
                raise argparse.ArgumentError(self, f"{alias!r} cannot stand for both {both}")
        setattr(namespace, self.dest, aliases)


@dataclass
class ModelFlags:
    model_path: str | None = option(None, MODEL, "folder or hub name of the model")
    tokenizer_path: str | None = option(
        None, MODEL, "folder or hub name; else --model-path, else what the worker reports"
    )
    tokenize_in_router: bool = option(
        False, MODEL, "send token ids to SGLang's http:// workers too, in place of relaying"
    )
    strict_model_names: bool = option(
        False, MODEL, "answer an unknown model name with a 404, even where one model is served"
    )
    chat_template: str | None = option(
        None,
        MODEL,
        "a template in place of the model's: a file, deepseek-v3.2 or deepseek-v4",
        metavar="FILE",
    )
    tool_call_parser: str | None = option(
        None, MODEL, "the format of its tool calls; else learned from the template", metavar="NAME"
    )
    reasoning_parser: str | None = option(
        None, MODEL, "the format of its reasoning; else learned from the template", metavar="NAME"
    )
    stops_skip_reasoning: bool = option(
        False, MODEL, "match a chat's stop strings in its answer alone, and not in its reasoning"
    )
    model_settings: dict[str, Any] = option(
        {},
        MODEL,
        "the tokenizer, template and parsers of each model, by its name; see docs/configuration.md",
        type=json_mapping,
        metavar="JSON",
    )
    model_aliases: dict[str, str] = option(
        {},
        MODEL,
        "one more name for a served model or adapter; repeat it for more",
        flag="model_alias",
        action=_AddAliases,
        nargs="+",
        metavar="NAME=MODEL",
    )

    def check(self) -> None:
        aliases = self.model_aliases
        for alias, model in aliases.items():
            if model == alias:
                raise ConfigError(f"--model-alias: {alias!r} stands for itself")
            if model in aliases:
                raise ConfigError(
                    f"--model-alias: {alias!r} stands for {model!r}, which is an alias too; "
                    "give the name that the workers report"
                )
        for name in self.choices_by_model():
            if name in aliases:
                origin = _origin(self.model_settings, name)
                raise ConfigError(f"{origin}: is an alias; write {aliases[name]!r} here")

    def default_choices(self) -> Choices:
        given = {name: name for name in _FOR_EACH_MODEL}
        if not self.tokenizer_path:
            given["tokenizer_path"] = "model_path"
        return {
            name: Choice(value, "--" + field.replace("_", "-"))
            for name, field in given.items()
            if (value := getattr(self, field)) and value != _AUTOMATIC
        }

    def choices_by_model(self) -> dict[str, Choices]:
        return {name: self._choices_for(name) for name in self.model_settings}

    def _choices_for(self, model: str) -> Choices:
        entry, choices = self.model_settings[model] or {}, dict(self.default_choices())
        if not isinstance(entry, dict):
            origin = _origin(self.model_settings, model)
            raise ConfigError(f"{origin}: takes a model's settings, each as `name: value`")
        seen = set()
        for key, value in entry.items():
            name, origin = plain_name(key), _origin(entry, key, f"{model}: ")
            if name not in _FOR_EACH_MODEL:
                hint = did_you_mean(name, _FOR_EACH_MODEL)
                raise ConfigError(f"{origin}: a model has only {', '.join(_FOR_EACH_MODEL)}{hint}")
            if name in seen:
                raise ConfigError(f"{origin}: is set twice")
            seen.add(name)
            if not isinstance(value, str | None):
                raise ConfigError(f"{origin}: takes one value, as text")
            if (text := (value or "").strip()) == _AUTOMATIC:
                choices.pop(name, None)
            elif text:
                choices[name] = Choice(text, origin)
        return choices


def _origin(mapping: dict[str, Any], key: str, within: str = "") -> str:
    place = f" ({mapping.places[key]})" if isinstance(mapping, Section) else ""
    return f"model_settings: {within}{key}{place}"
