"""Tokenway under sglang-router's import name, for a trainer that runs unchanged.

Python finds it only when `tokenway compat-path` is on PYTHONPATH.
"""

__all__ = ["__version__", "launch_router", "launch_server", "router_args"]

# Trainers choose their routes by this. It is the release whose routes Tokenway serves.
__version__ = "0.3.2"
