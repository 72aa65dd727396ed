"""A plugin of SGLang that notes the sampling settings of each request that its scheduler queues.

Sampled tokens cannot show those settings, so the check reads them here, where they take effect.
"""

import json
import os
from pathlib import Path
from typing import Any

_PATH_VARIABLE = "CHECK_SGLANG_SCHEDULER_LOG"
_SETTINGS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
)
_DIGITS = 5  # One of the protocols carries 32-bit floats.


class SchedulerLog:
    """An engine writes to it if it has `environment`, and `folder` on its `PYTHONPATH`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._path = folder / "scheduler.jsonl"
        self._path.touch()
        self.environment = {_PATH_VARIABLE: self._path}
        (package := folder / "scheduler_log-0.dist-info").mkdir()
        (package / "METADATA").write_text("Name: scheduler_log\nVersion: 0\n")
        (package / "entry_points.txt").write_text(
            f"[sglang.srt.plugins]\nscheduler_log = {__name__}:register\n"
        )

    def take(self) -> list[dict[str, float]]:
        """The distinct settings since the last call."""
        lines = sorted(set(self._path.read_text().splitlines()))
        self._path.write_text("")
        return [json.loads(line) for line in lines]


def register() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    target = "sglang.srt.managers.scheduler.Scheduler._add_request_to_queue"
    HookRegistry.register(target, _note, HookType.BEFORE)


def _note(_scheduler: Any, req: Any, *_: Any, **__: Any) -> None:
    if req.rid.startswith("HEALTH_CHECK"):
        return
    given = {name: round(float(getattr(req.sampling_params, name)), _DIGITS) for name in _SETTINGS}
    with Path(os.environ[_PATH_VARIABLE]).open("a") as log:
        print(json.dumps(given), file=log)
