"""Abilities that only some workers have."""

from enum import Enum


class Feature(Enum):
    """The value says which workers have it, for the error that a client gets without one."""

    CONSTRAINT = "a worker that has a tokenizer (not started with --skip-tokenizer-init)"
    MIN_TOKENS = "a worker with a tokenizer (not started with --skip-tokenizer-init)"
    ENGINE_HTTP = "the engine's own HTTP server"
