"""Random identifiers."""

import os

_unused: list[str] = []
os.register_at_fork(after_in_child=_unused.clear)


def new_id() -> str:
    """Always 32 characters: the engine aborts by prefix, so no id may begin another."""
    while True:
        try:
            return _unused.pop()
        except IndexError:  # A request takes three, so they are drawn many to a system call.
            _unused.extend(os.urandom(4096).hex(" ", 16).split())
