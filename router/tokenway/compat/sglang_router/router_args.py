from tokenway.launch_router import RouterArgs

__all__ = ["RouterArgs"]
