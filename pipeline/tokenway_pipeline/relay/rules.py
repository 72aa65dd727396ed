"""What the relay must know of an API. Each dialect has its own `RelayRules`."""

from collections.abc import Mapping
from enum import Enum, auto
from types import MappingProxyType
from typing import TYPE_CHECKING

from tokenway_pipeline.base.errors import TokenwayError
from tokenway_pipeline.base.tenants import Tenant
from tokenway_pipeline.fleet.features import Feature
from tokenway_pipeline.preparation.bodies import Fields
from tokenway_pipeline.preparation.schemas import Body
from tokenway_pipeline.relay.tensors import TENSOR_KEYS

if TYPE_CHECKING:
    from tokenway_pipeline.relay.job import RelayJob

# By the field that asks for it, the start of the key that the reply must then hold.
TRAINER_OUTPUTS = {
    "return_routed_experts": "routed_experts",
    "return_indexer_topk": "indexer_topk",
    "return_hidden_states": "hidden_states",
    "return_sampling_mask": "output_token_sampling_mask",
    "return_prompt_token_ids": "prompt_token_ids",
}
MEDIA_FIELDS = ("image_data", "video_data", "audio_data")
PROMPT, CACHED, COMPLETION = range(3)  # the places in a list of token counts


class LoraSpelling(Enum):
    """Where SGLang reads a LoRA adapter's name. vLLM always reads it in `model`."""

    LORA_PATH = auto()
    MODEL_OR_LORA_PATH = auto()
    MODEL = auto()
    NOWHERE = auto()
    IRRELEVANT = auto()  # The answer is the same for every adapter.


class RelayRules:
    """These defaults suit an API whose bodies and replies the router does not look into."""

    # Whether the router knows the fields that make tokens, and SGLang takes `rid` and a bootstrap
    # room. Only then can it serve from a pair, check the outputs and write an aborted reply.
    generates = False
    runs_the_model = True  # else it uses no tokens
    has_output = True  # whether the model makes tokens for it
    needs: Feature | None = None  # of a worker that has this route, where not every server does
    lora_spelling = LoraSpelling.NOWHERE
    # Who reads `cache_salt`, unless it `generates`. SGLang 0.5 drops it even in Anthropic's API.
    reads_salt = Feature.VLLM_HTTP
    schema: type[Body] = Body  # whose tables say which engine reads which field
    options: Mapping[str, type[Body]] = MappingProxyType({})  # the same, for nested objects
    prompt_fields: tuple[str, ...] = ()  # that can hold a batch
    ids_field = "input_ids"
    counts_each_sample = False  # whether each sample has its token counts, in place of one usage
    events_without_tokens = 0  # of each sample
    # The keys of its usage, each with the counts that it adds to.
    usage_keys: tuple[tuple[bytes, tuple[int, ...]], ...] = (
        (b'"prompt_tokens"', (PROMPT,)),
        (b'"cached_tokens"', (CACHED,)),
        (b'"completion_tokens"', (COMPLETION,)),
    )

    def samples_per_prompt(self, fields: Fields) -> object:
        return fields["n"]

    def has_media(self, fields: Fields) -> bool:
        return any(map(fields.is_set, MEDIA_FIELDS))

    def id_to_store_under(self, tenant: Tenant) -> str | None:
        """Where the worker keeps its reply, and a later request can name it."""
        return None

    def lasting_text(self, prompt: bytes) -> bytes:
        """The prompt's JSON, less what a client changes in each request, for routing."""
        return prompt

    def asked_outputs(self, fields: Fields) -> set[str]:
        """The keys that the reply must hold. Each is the start of one, as flat forms add to it."""
        return set()

    def wants_prompt_logprobs(self, fields: Fields) -> bool:
        return False

    def shows_usage(self, fields: Fields) -> bool:
        """Whether its stream gives the token counts."""
        return True

    def amend(self, relay: "RelayJob", pieces: list[bytes]) -> list[bytes]:
        """A whole reply, as `PieceCutter` cut it, with whatever the router adds."""
        return pieces

    def aborted_reply(self, relay: "RelayJob", *, stream: bool) -> bytes:
        """For a request that was aborted before any worker had answered it."""
        raise TokenwayError(503, "the request was aborted", code="aborted")

    def aborted_ending(self, relay: "RelayJob", latest_events: bytes) -> bytes | None:
        """Ends the stream of a worker that can only be stopped by hanging up."""
        return None


def outputs_among(fields: Fields, keys: Mapping[str, str]) -> set[str]:
    """The trainer's outputs, and those of `keys`, that the body asks for."""
    on = {name for name in fields.raw if name.startswith("return_") and fields.is_on(name)}
    outputs = {key for name, key in {**TRAINER_OUTPUTS, **keys}.items() if name in on}
    if "return_outputs_via_store" in on and not outputs.isdisjoint(TENSOR_KEYS):
        outputs.add("output_store_ref")
    return outputs
