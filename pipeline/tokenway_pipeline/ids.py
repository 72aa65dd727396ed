"""Random identifiers."""

import os


def new_id() -> str:
    """Always 32 characters: the engine aborts by prefix, so no id may begin another."""
    return os.urandom(16).hex()
