"""What the relay knows of OpenAI's chat and completions."""

import time
from abc import ABC, abstractmethod
from types import MappingProxyType
from typing import Any

from tokenway_pipeline.base.json import encode, sse
from tokenway_pipeline.dialects.columns import DONE
from tokenway_pipeline.dialects.openai.schemas import StreamOptions
from tokenway_pipeline.dialects.sglang.meta_info import aborted_meta_info, relayed_sample_id
from tokenway_pipeline.preparation.bodies import Fields
from tokenway_pipeline.relay.documents import parse
from tokenway_pipeline.relay.events import split_events
from tokenway_pipeline.relay.job import RelayJob
from tokenway_pipeline.relay.rules import LoraSpelling, RelayRules, outputs_among


class OpenAIRelay(RelayRules, ABC):
    generates = True
    lora_spelling = LoraSpelling.MODEL_OR_LORA_PATH
    options = MappingProxyType({"stream_options": StreamOptions})
    token_ids_key: str

    @abstractmethod
    def empty_choice(self, *, stream: bool) -> tuple[str, dict[str, Any]]:
        """The reply's `object`, and the fields of a choice that holds no output."""

    def asked_outputs(self, fields: Fields) -> set[str]:
        keys = {"return_meta_info": "meta_info", "return_token_ids": self.token_ids_key}
        return outputs_among(fields, keys) | ({"logprobs"} if fields.is_on("logprobs") else set())

    def shows_usage(self, fields: Fields) -> bool:
        options = fields["stream_options"]
        return isinstance(options, dict) and bool(options.get("include_usage"))

    def aborted_reply(self, relay: RelayJob, *, stream: bool) -> bytes:
        reply = self._aborted(relay, stream=stream)
        return sse(reply) + DONE if stream else encode(reply)

    def aborted_ending(self, relay: RelayJob, latest_events: bytes) -> bytes:
        """It carries the worker's own id."""
        event = self._aborted(relay, stream=True)
        del event["usage"]
        for choice in event["choices"]:
            choice.get("delta", {}).pop("role", None)  # Clients add the deltas up.
        for _, payload in split_events(latest_events):
            if payload and isinstance(last := parse(payload), dict):
                event |= {key: last[key] for key in ("id", "created", "model") if key in last}
        return sse(event) + DONE

    def _aborted(self, relay: RelayJob, *, stream: bool) -> dict[str, Any]:
        kind, choice = self.empty_choice(stream=stream)
        if "meta_info" in relay.outputs:
            choice["meta_info"] = aborted_meta_info(relayed_sample_id(relay, 0))
        ending = {"logprobs": None, "finish_reason": "abort"}
        return {
            "id": relay.id,
            "object": kind,
            "created": int(time.time()),
            "model": relay.pool.name,
            "choices": [{"index": index, **choice, **ending} for index in range(relay.count)],
            "usage": {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0},
        }
