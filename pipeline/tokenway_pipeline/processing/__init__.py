"""Stage 5: turn the engine's output into the client's reply."""

from tokenway_pipeline.preparation.prepared import Job, Relay
from tokenway_pipeline.processing.reply import Reply
from tokenway_pipeline.processing.sample_sink import SampleSink
from tokenway_pipeline.processing.sink import Sink


def process(job: Job, reply: Reply) -> Sink:
    return job.sink(reply) if isinstance(job, Relay) else SampleSink(job, reply)
