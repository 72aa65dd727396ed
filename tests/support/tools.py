"""Finds the outside programs that some tests run. `.ci/tools` installs them."""

import os
import shutil
from pathlib import Path

import pytest

_INSTALLED = Path(__file__).parents[2] / ".tools" / "bin"


def program(name):
    """Its path. Without it the test is skipped, or fails where every test must run."""
    path = shutil.which(name, path=_INSTALLED) or shutil.which(name)
    if path is None:
        lacking = pytest.fail if os.environ.get("TOKENWAY_TESTS_NEED_TOOLS") else pytest.skip
        lacking(f"{name} is not installed; .ci/tools installs it")
    return path
