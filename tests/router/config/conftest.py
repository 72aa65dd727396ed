import os

import pytest

from tokenway.cli import router_parser
from tokenway.config import RouterConfig
from tokenway.config.options import read_flags


@pytest.fixture(autouse=True)
def clean_surroundings(monkeypatch, tmp_path):
    for variable in [name for name in os.environ if name.startswith("TOKENWAY_")]:
        monkeypatch.delenv(variable)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def read(monkeypatch, tmp_path):
    """The router's settings from flags, the text of a file, and variables."""

    def read_settings(flags="", file=None, **variables):
        arguments = flags.split() if isinstance(flags, str) else flags
        if file is not None:
            (tmp_path / "t.yaml").write_bytes(file if isinstance(file, bytes) else file.encode())
            arguments = ["--config", "t.yaml", *arguments]
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv("TOKENWAY_" + name, value)
            return read_flags(router_parser("tokenway", "").read(arguments), RouterConfig)

    return read_settings


@pytest.fixture
def warnings(monkeypatch):
    """What the parser warns of. A router that ran earlier keeps its log from `caplog`."""
    lines = []
    monkeypatch.setattr(
        "tokenway.config.sources.parser.logger.warning",
        lambda form, *args: lines.append(form % args),
    )
    return lines
