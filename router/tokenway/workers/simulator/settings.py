"""What the operator chose for a simulator."""

from dataclasses import dataclass, field

from tokenway.workers.simulator.faults import Fault


@dataclass(slots=True)
class SimulatorSettings:
    """Each field is the flag of the same name. Speeds and faults may change while it runs."""

    prefill_tokens_per_second: float = 0.0
    decode_step_seconds: float = 0.0
    decode_seconds_per_request: float = 0.0
    page_size: int = 16
    max_total_tokens: int = 1_024_000
    default_max_new_tokens: int = 128
    mean_reply_tokens: int | None = None
    vocab_size: int | None = None
    faults: list[Fault] = field(default_factory=list)
