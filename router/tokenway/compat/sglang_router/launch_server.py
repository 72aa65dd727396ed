"""verl takes these two names from here. The original also starts engines, and this does not."""

import sys

from tokenway.launch_router import RouterArgs, launch_router

__all__ = ["RouterArgs", "launch_router"]

if __name__ == "__main__":
    sys.exit(
        "Tokenway does not start engines this way. Start each with sglang.launch_server, "
        "and the router with sglang_router.launch_router."
    )
