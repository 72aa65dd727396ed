"""Stage 5: turn the engine's output into the client's reply."""

from tokenway_pipeline.preparation.prepared import Job, Relay
from tokenway_pipeline.processing.relay.sink import RelaySink
from tokenway_pipeline.processing.reply import Reply
from tokenway_pipeline.processing.sample_sink import SampleSink
from tokenway_pipeline.processing.sink import Sink


def process(job: Job, reply: Reply) -> Sink:
    return RelaySink(job, reply) if isinstance(job, Relay) else SampleSink(job, reply)
