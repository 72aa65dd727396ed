"""What the operator chose for a simulator."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from tokenway_worker.simulator.faults import Fault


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
    num_layers: int = 4
    num_experts: int = 64
    experts_per_token: int = 2
    indexer_layers: int = 3
    indexer_topk: int = 5
    hidden_size: int = 8
    decode_repeats_prompt_rows: bool = False
    output_store_dir: str | Path | None = None
    dp_size: int = 1
    load_balance_method: Literal["round_robin", "follow_bootstrap_room"] = "round_robin"
    is_embedding: bool = False
    lora_paths: list[str] = field(default_factory=list)
    kv_events: bool = False
    faults: list[Fault] = field(default_factory=list)

    def step_seconds(self, running: int) -> float:
        return self.decode_step_seconds + running * self.decode_seconds_per_request
