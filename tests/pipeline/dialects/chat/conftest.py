import pytest

from tests.pipeline.dialects.chat.support import MARKERS, TEMPLATE
from tests.support.tiny_model import write_tiny_model


@pytest.fixture(scope="session")
def agent_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent-model")
    return write_tiny_model(folder, template=TEMPLATE, extra_special=MARKERS)


@pytest.fixture
async def agent(start, agent_model):
    return await start(model=agent_model)


@pytest.fixture
def start_with(start, tmp_path):
    """Starts a router whose model has this template."""
    return lambda template, **flags: start(
        model=write_tiny_model(tmp_path / "model", template=template), **flags
    )
