import pytest


@pytest.fixture(params=["grpc", "http"])
def protocol(request):
    return request.param
