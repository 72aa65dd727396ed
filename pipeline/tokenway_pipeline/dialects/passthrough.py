"""The routes that are only relayed, to single HTTP workers."""

from tokenway_pipeline.dialects.dialect import Dialect
from tokenway_pipeline.fleet.features import Feature
from tokenway_pipeline.preparation.generation import Task
from tokenway_pipeline.preparation.schemas import Body
from tokenway_pipeline.relay.rules import LoraSpelling, RelayRules


class EngineBody(Body):
    """Passed on to an HTTP worker, which knows its other fields."""

    model: str | None = None


class Passthrough(Dialect[EngineBody]):
    task = Task.RELAY_ONLY
    schemas = (EngineBody,)

    def __init__(
        self,
        path: str,
        summary: str,
        lora_spelling: LoraSpelling = LoraSpelling.NOWHERE,
        *,
        streams: bool = False,
        needs: Feature | None = None,
    ) -> None:
        self.path, self.summary, self.streams = path, f"{summary}, on an HTTP worker", streams
        self.relay = RelayRules()
        self.relay.lora_spelling, self.relay.needs = lora_spelling, needs
        self.relay.has_output = streams


PASSTHROUGH = (
    Passthrough(
        "/encode", "SGLang's embeddings", LoraSpelling.LORA_PATH, needs=Feature.SGLANG_HTTP
    ),
    Passthrough(
        "/inference/v1/generate", "vLLM's ids in and out", streams=True, needs=Feature.VLLM_HTTP
    ),
    Passthrough("/v1/classify", "Classify"),
    Passthrough("/v1/rerank", "Rerank"),
    Passthrough("/v1/score", "Score"),
)
