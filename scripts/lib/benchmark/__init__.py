"""The benchmark behind `scripts/bench`. It reads Linux's process accounting, so it needs Linux."""
