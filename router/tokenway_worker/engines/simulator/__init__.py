"""An engine without weights: repeatable tokens, set speeds, a prefix cache, faults on demand."""
