"""Settles a model's figures from what its workers report and what its files say."""

from collections.abc import Sequence

from tokenway.backends.adapter import Description
from tokenway.backends.sglang_settings import sampling_values
from tokenway.fleet.model_files import ModelFiles
from tokenway_pipeline.engine import RequestKind, SamplingDefaults
from tokenway_pipeline.limits import MAX_INT32
from tokenway_pipeline.model import Model

# What SGLang's servicer reports when the scheduler did not tell it.
_PLACEHOLDER_VOCAB_SIZE = 128_256


def settle_model(name: str, workers: Sequence[tuple[Description, ModelFiles]]) -> Model:
    """The limits are those of the roomiest worker. Selection passes over the others."""
    first, files = workers[0]
    profiles = [description.profile for description, _ in workers]
    fallback = files.config.get("max_position_embeddings") or MAX_INT32
    context = max(profile.context_length or fallback for profile in profiles)
    longest = max(profile.max_prompt_length or context for profile in profiles)
    return Model(
        name=name,
        tokenizer=files.tokenizer,
        chat_template=files.chat_template,
        formats=files.formats,
        vocab_size=_vocab_size(first.vocab_size, files),
        eos_ids=files.tokenizer.eos_ids | first.profile.eos_ids,
        context_length=context,
        max_prompt_length=min(longest, context - 1 if first.is_generation else context),
        sampling_defaults=settle_sampling_defaults(first, files)[RequestKind.CHAT],
    )


def settle_sampling_defaults(worker: Description, files: ModelFiles) -> SamplingDefaults:
    in_files = sampling_values(files.generation_config)
    chat = {name: in_files[name] for name in worker.chat_defaults_in_files if name in in_files}
    chat.update(worker.sampling_defaults.get(RequestKind.CHAT, {}))
    return {**worker.sampling_defaults, RequestKind.CHAT: chat}


def _vocab_size(reported: int | None, files: ModelFiles) -> int:
    if reported is not None and reported != _PLACEHOLDER_VOCAB_SIZE:
        return reported
    text = files.config.get("text_config")  # where a multimodal model has it
    configured = files.config.get("vocab_size") or (
        text.get("vocab_size") if isinstance(text, dict) else None
    )
    return configured if isinstance(configured, int) else files.tokenizer.size
