from tests.router.api.grpc.conftest import open_door

__all__ = ["open_door"]
