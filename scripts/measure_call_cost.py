"""Shows that a tool call's cost is linear: the CPU for 100 kB of arguments, and for 1 MB.

Each token goes alone through the stop decoder, the parser and the event writer. No socket is used.
"""

import json
from time import process_time

from tokenway.fleet.hub import DEFAULT_MODEL, locate
from tokenway_pipeline.dialects.openai.chat import ChatDialect
from tokenway_pipeline.dialects.openai.schemas import ChatRequest
from tokenway_pipeline.fleet import Pool
from tokenway_pipeline.model import Model
from tokenway_pipeline.model.formats import ModelFormats
from tokenway_pipeline.model.tokenizer import Tokenizer
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.preparation.pools import Target
from tokenway_pipeline.preparation.prepared import Request
from tokenway_pipeline.preparation.samples import make_samples
from tokenway_pipeline.processing.parsing import SampleParser
from tokenway_pipeline.processing.stop_decoder import StopDecoder

LINE = 'if size < limits["most"]: print("fits")  # naïve\n'
TOOL = {"name": "write", "parameters": {"properties": {"text": {"type": "string"}}}}
# One format for each way of writing a string: as JSON, between tags, and in quotes of its own.
CALLS = {
    "qwen": lambda text: f"<tool_call>{json.dumps({'name': 'write', 'arguments': {'text': text}})}",
    "qwen3_coder": lambda text: f"<function=write><parameter=text>{text}</parameter></function>",
    "gemma4": lambda text: f'<|tool_call>call:write{{text:<|"|>{text}<|"|>}}<tool_call|>',
}


def seconds_for(tokenizer: Tokenizer, name: str, size: int) -> float:
    model = Model(
        name="measured",
        tokenizer=tokenizer,
        chat_template=None,
        formats=ModelFormats.choose("", name, "qwen3"),
        vocab_size=tokenizer.size,
        eos_ids=tokenizer.eos_ids,
        context_length=2**30,
        max_prompt_length=1,
        sampling_defaults={},
    )
    body = ChatRequest(messages=[], input_ids=[0], tools=[{"function": TOOL}], stream=True)
    chat, audit = ChatDialect(), Audit()
    generation = chat.read(body, audit)
    [sample] = make_samples(generation, Target(Pool(model.name), model, None), audit, embeds=False)
    assert sample.parsing
    decoder, parser = StopDecoder(sample), SampleParser(sample, sample.parsing)
    writer = chat.writer(body, generation, model, Request(chat, b"", {}, 0.0)).sample_writer(sample)
    ids = tokenizer.encode(CALLS[name](LINE * (size // len(LINE))), add_special_tokens=False)
    began, streamed = process_time(), 0
    for token_id in ids:
        pieces = parser.feed(decoder.feed([token_id]))
        streamed += b'"arguments"' in writer.add_as_events(pieces, [token_id], None)
    seconds = process_time() - began
    assert streamed > len(ids) / 2, "the arguments did not stream"
    return seconds


if __name__ == "__main__":
    loaded = Tokenizer.load(locate(DEFAULT_MODEL))
    for format_name in CALLS:
        small, large = (seconds_for(loaded, format_name, size) for size in (100_000, 1_000_000))
        print(
            f"{format_name:12} 100 kB {small:.2f} s, 1 MB {large:.2f} s: {large / small:.1f} times"
        )
