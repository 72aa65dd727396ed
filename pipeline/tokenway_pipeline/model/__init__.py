"""What the pipeline knows about a model that is being served."""

from collections.abc import Mapping
from dataclasses import dataclass

from tokenway_pipeline.model.chat_template import ChatTemplate
from tokenway_pipeline.model.formats import ModelFormats
from tokenway_pipeline.model.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class Model:
    name: str
    tokenizer: Tokenizer
    chat_template: ChatTemplate | None
    formats: ModelFormats
    vocab_size: int
    eos_ids: frozenset[int]
    context_length: int  # prompt and output together
    max_prompt_length: int
    sampling_defaults: Mapping[str, float]
    layer_count: int | None = None  # if its config.json has it
