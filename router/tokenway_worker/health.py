"""What a worker answers to health checks. Tests change it; requests are served regardless."""

import asyncio
from typing import Literal

HealthMode = Literal["healthy", "unhealthy", "slow"]


class Health:
    def __init__(self) -> None:
        self.mode: HealthMode = "healthy"
        self._changed = asyncio.Event()

    def set(self, mode: HealthMode) -> None:
        self.mode = mode
        self._changed.set()

    async def check(self) -> bool:
        """A slow worker answers when its mode changes, as one that has loaded its weights does."""
        while self.mode == "slow":
            self._changed.clear()
            await self._changed.wait()
        return self.mode == "healthy"
