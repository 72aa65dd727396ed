import pytest

from tests.pipeline.sessions.templates import TEMPLATES, write_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("agent"), TEMPLATES["newline"])


@pytest.fixture
async def router(start, model):
    return await start(model=model)
