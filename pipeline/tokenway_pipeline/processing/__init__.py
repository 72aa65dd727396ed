"""Stage 5: turn the engine's ids and logprobs into the client's reply."""

from tokenway_pipeline.preparation.prepared import Sample
from tokenway_pipeline.processing.reply import Reply
from tokenway_pipeline.processing.sink import Sink


def process(sample: Sample, reply: Reply) -> Sink:
    return Sink(sample, reply)
