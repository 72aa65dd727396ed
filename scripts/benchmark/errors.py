"""The one error that ends a run with a message and no traceback."""


class BenchmarkError(Exception):
    """A process failed or a reply was wrong, so no figure can be trusted."""
