"""A chat's images. The prompt gets the template's placeholder for each, and the worker its URL."""

import re
import string
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from xxhash import xxh3_64_intdigest

from tokenway_pipeline.base.errors import FieldError
from tokenway_pipeline.base.records import Record, replace
from tokenway_pipeline.base.settings import ImageSettings
from tokenway_pipeline.fleet.features import Feature
from tokenway_pipeline.model.chat_template import ChatTemplate
from tokenway_pipeline.model.chat_template.habits import PROBE_NAME, PROBE_USER
from tokenway_pipeline.model.tokenizer import Tokenizer
from tokenway_pipeline.ports.engine import Image
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.preparation.conversation import Conversation
from tokenway_pipeline.preparation.generation import SampleOptions
from tokenway_pipeline.preparation.prompts import Prompt
from tokenway_pipeline.preparation.schemas import TrainerFields

Json = dict[str, Any]

_DATA_URL = re.compile(r"data:([\w.+-]+/[\w.+-]+)(?:;[\w-]+=[\w.+-]+)*;base64,", re.A | re.I)
# Stricter than any URL parser, so that the worker's cannot find another host in it.
_WEB_URL = re.compile(r"https?://([\w.:\[\]-]+)(?:[/?][!-~]*)?", re.A)
_BASE64 = (string.ascii_letters + string.digits + "+/").encode()
_SPACE = string.whitespace.encode()
# Base64 is read in slices, between which the event loop's thread can run.
_SLICE = 1 << 18
_MAX_COPIED_BYTES = 1 << 30
_PART_FORMS: tuple[Json, ...] = ({"type": "image"}, {"type": "image_url", "image_url": {"url": ""}})
_RESULTS = ("tool", "function")
# Each depends on the prompt's ids or positions, which only the worker knows once images expand.
_UNKNOWABLE = (
    "return_routed_experts",
    "return_indexer_topk",
    "return_hidden_states",
    "return_outputs_via_store",
    "return_prompt_token_ids",
    "return_token_ids",
)


def _refusal(field: str, cause: str) -> FieldError:
    """With this code, a fleet that also has HTTP workers relays the request to one."""
    return FieldError(field, cause, code="unsupported_parameter")


class _Placeholder(Record):
    """How a template shows an image."""

    part: Json  # the form in which it takes one
    token_ids: frozenset[int]  # each comes once for each image, and nowhere else
    in_results: bool  # whether it shows one inside a tool's result


class _Part(dict[str, Any]):
    """An image among a message's parts. A template cannot read an attribute named like this."""

    __slots__ = ("_url",)
    _url: bytes


class ChatImages:
    """Follows the images of one chat from its messages into its prompt."""

    __slots__ = ("_audit", "_bytes", "_fields", "_placeholder", "_settings", "_tokenizer", "_urls")

    def __init__(self, tokenizer: Tokenizer, settings: ImageSettings, audit: Audit) -> None:
        self._tokenizer = tokenizer
        self._settings = settings
        self._audit = audit
        self._placeholder: _Placeholder | None = None  # None until there is an image
        self._fields: list[str] = []
        self._bytes = 0
        self._urls: list[bytes] = []  # in the prompt's order

    def read(self, template: ChatTemplate, given: Json, field: str) -> Json:
        """The part that the template gets in place of the client's."""
        settings, url = self._settings, _read_url(given, field, self._audit)
        field += ".image_url"
        if self._placeholder is None:
            self._placeholder = _placeholder_of(template, self._tokenizer)
            if self._placeholder is None:
                raise _refusal(field, "the model's chat template has no placeholder for an image")
            self._audit.need(field, Feature.IMAGES)
        self._fields.append(field)
        if len(self._fields) > settings.max_count:
            raise _refusal(field, f"a request may hold {settings.max_count} images (--max-images)")
        self._bytes += len(url)
        if self._bytes > settings.max_bytes:
            cause = f"a request's images may take {settings.max_bytes} bytes (--max-image-bytes)"
            raise _refusal(field, cause)
        part = _Part(self._placeholder.part)
        part._url = _checked(url, field, settings)
        return part

    def fit(self, template: ChatTemplate, messages: list[Json], *, has_tools: bool) -> list[Json]:
        """As `ChatTemplate.fit`, which can change the images' order."""
        if self._placeholder is None:
            return template.fit(messages, has_tools=has_tools)
        roles = ("function",) if self._placeholder.in_results else _RESULTS
        fitted = template.fit(_move_out_of_results(messages, roles), has_tools=has_tools)
        self._urls = [part._url for message in fitted for part in _images_in(message)]
        return fitted

    def attach_to(self, prompt: Prompt) -> Prompt:
        if self._placeholder is None:
            return prompt
        ids, count = np.asarray(prompt.ids), len(self._fields)
        for token_id in self._placeholder.token_ids:
            positions = np.flatnonzero(ids == token_id).tolist()
            if len(positions) > count:
                token = self._tokenizer.added_tokens[token_id]
                raise _refusal("messages", f"their text holds {token}, which stands for an image")
            if min(len(positions), len(self._urls)) < count:
                cause = f"the chat template shows {len(positions)} of their {count} images"
                raise _refusal("messages", cause + "; put them in user messages or tool results")
        images = [
            Image(url, position, xxh3_64_intdigest(url) >> 32)
            for url, position in zip(self._urls, positions, strict=True)
        ]
        return replace(prompt, images=images)


def refuse_beside_ids(chat: Conversation, field: str) -> None:
    """A client's own ids stand in for the messages, whose images would be lost."""
    for message in chat.messages:
        content = message.get("content")
        if isinstance(content, list) and any(part.get("type") == "image_url" for part in content):
            raise _refusal(field, "cannot be combined with images on a gRPC worker")


def check_beside_images(
    images: Sequence[Image], options: SampleOptions, trainer: TrainerFields | None
) -> None:
    if options.sampling.n * sum(len(image.url) for image in images) > _MAX_COPIED_BYTES:
        cause = f"each sample is sent the images, which may come to {_MAX_COPIED_BYTES} bytes"
        raise _refusal("n", cause)
    asked = [name for name in _UNKNOWABLE if getattr(trainer, name, False)]
    if options.logprobs is not None and options.logprobs.prompt_start is not None:
        asked.append("logprob_start_len")
    if asked:
        cause = "cannot be combined with images on a gRPC worker, which alone knows their tokens"
        raise _refusal(asked[0], cause)


def _read_url(part: Json, field: str, audit: Audit) -> str:
    given = part.get("image_url")
    options = {"url": given} if isinstance(given, str) else given
    if not isinstance(options, dict) or not isinstance(url := options.get("url"), str):
        raise FieldError(f"{field}.image_url", 'must be like {"url": "data:image/png;base64,…"}')
    for prefix, keys in (field, part), (f"{field}.image_url", options):
        for key, value in keys.items():
            if value is None or key in ("type", "image_url", "url", "cache_control"):
                continue
            if key != "detail":  # Such as `max_pixels`, which changes what the model sees.
                raise _refusal(f"{prefix}.{key}", "a gRPC worker is sent only the image's URL")
            if value != "auto":
                cause = "ignored, since the worker's own settings size an image"
                audit.warn("messages[].content[].image_url.detail", cause)
    return url


def _checked(url: str, field: str, settings: ImageSettings) -> bytes:
    """Engines take any other text for the path of a file on their own disk."""
    if header := _DATA_URL.match(url):
        return _clean_data_url(url, header, field)
    if url[:5].lower() == "data:":
        raise _refusal(field, "a data: URL must begin like data:image/png;base64,")
    if not settings.hosts:
        raise _refusal(field, "must be a data: URL, since --allowed-image-hosts lists no host")
    if (web := _WEB_URL.fullmatch(url)) and web[1].lower() in settings.hosts:
        return url.encode()
    cause = "must be a data: URL, or a percent-encoded http(s) URL on one of --allowed-image-hosts"
    raise _refusal(field, cause)


def _clean_data_url(url: str, header: re.Match[str], field: str) -> bytes:
    """Without line breaks and with its padding, since engines decode strictly."""
    slices, end = [], len(url.rstrip(string.whitespace + "="))
    for start in range(header.end(), end, _SLICE):
        data = url[start : min(start + _SLICE, end)].encode("ascii", "replace")
        if strays := data.translate(None, _BASE64):
            if strays.translate(None, _SPACE):
                raise FieldError(field, "its data is not base64")
            data = data.translate(None, _SPACE)
        slices.append(data)
    length = sum(map(len, slices))
    if not length or length % 4 == 1:
        raise FieldError(field, "its data is empty or cut off")
    return b"".join([f"data:{header[1].lower()};base64,".encode(), *slices, b"=" * (-length % 4)])


def _images_in(message: Json) -> Iterator[_Part]:
    if isinstance(content := message["content"], list):
        yield from (part for part in content if isinstance(part, _Part))


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _move_out_of_results(messages: list[Json], roles: tuple[str, ...]) -> list[Json]:
    """To a user message after the turn's last result. A number ties each to its old place."""
    moved: list[Json] = []
    shown: list[Json] = []
    after_results = 0
    for message in [*messages, {"role": "assistant"}]:
        if message["role"] == "assistant" and shown:
            moved.insert(after_results, {"role": "user", "content": shown})
            shown = []
        elif message["role"] in roles and any(_images_in(message)):
            content = []
            for part in message["content"]:
                if isinstance(part, _Part):
                    name = f"Image {len(shown) // 2 + 1}"
                    shown += [_text(f"{name} from the tool:"), part]
                    part = _text(f"[{name} is in the next user message.]")
                content.append(part)
            message = message | {"content": content}
        moved.append(message)
        if message["role"] in _RESULTS:
            after_results = len(moved)
    return moved[:-1]


_placeholders: WeakKeyDictionary[ChatTemplate, _Placeholder | None] = WeakKeyDictionary()


def _placeholder_of(template: ChatTemplate, tokenizer: Tokenizer) -> _Placeholder | None:
    if template not in _placeholders:
        found = (_observe(template, tokenizer, part) for part in _PART_FORMS)
        _placeholders[template] = next(filter(None, found), None)
    return _placeholders[template]


def _observe(template: ChatTemplate, tokenizer: Tokenizer, part: Json) -> _Placeholder | None:
    """Renders a message with no image, one and two, and sees which added tokens keep count."""
    arguments = "{}" if template.habits.wants_arguments_as_text else {}
    function = {"name": PROBE_NAME, "arguments": arguments}
    call = {"id": "probe0001", "type": "function", "function": function}
    calling = {"role": "assistant", "content": "", "tool_calls": [call]}

    def counting_ids(before: list[Json], message: Json) -> frozenset[int]:
        counts = []
        for images in range(3):
            chat = [*before, message | {"content": [_text("probe_text"), *[part] * images]}]
            try:
                text = template.render(template.fit(chat, has_tools=False))
            except FieldError:
                return frozenset()
            if "probe_text" not in text or "'probe_text'" in text or '"probe_text"' in text:
                return frozenset()  # It leaves the list out, or prints it as data.
            counts.append(Counter(tokenizer.encode(text, add_special_tokens=False)))
        added = filter(tokenizer.added_tokens.__contains__, counts[1])
        return frozenset(i for i in added if [count[i] for count in counts] == [0, 1, 2])

    if not (token_ids := counting_ids([], {"role": "user"})):
        return None
    in_results = counting_ids([PROBE_USER, calling], {"role": "tool", "tool_call_id": call["id"]})
    return _Placeholder(part, token_ids, in_results == token_ids)
