"""Finds the two routers' executables, and installs SMG if it is missing."""

import shutil
import subprocess
import sys
from pathlib import Path

from benchmark.errors import BenchmarkError
from benchmark.servers import Router

TOKENWAY, SMG, FLOOR = "Tokenway", "SMG", "Floor"
SMG_VERSION = "1.13.0"
_SMG_ENVIRONMENT = Path(__file__).resolve().parents[2] / ".venv-smg"
_PRINT_VERSIONS = """
from importlib.metadata import version
from platform import python_version
print(f"{version('tokenway')} (tokenizers {version('tokenizers')}, Python {python_version()})")
"""


def find_tokenway(path: str | None = None, grpc_transport: str | None = None) -> Router:
    executable = _executable(path or Path(sys.executable).with_name("tokenway"))
    # The interpreter beside the executable sees the packages that the router will load.
    version = _output(executable.resolve().with_name("python"), "-c", _PRINT_VERSIONS)
    if grpc_transport is None:
        return Router(TOKENWAY, (str(executable), "serve"), version)
    command = (str(executable), "serve", "--grpc-transport", grpc_transport)
    return Router(TOKENWAY, command, f"{version} on the {grpc_transport} transport")


def find_smg(path: str | None = None) -> Router:
    executable = _executable(path or _install_smg())
    version = _output(executable, "--version").removeprefix("smg ")
    return Router(SMG, (str(executable), "launch"), version)


def floor() -> Router:
    return Router(FLOOR, (sys.executable, "-P", str(Path(__file__).with_name("floor.py"))), "")


def _install_smg() -> Path:
    """In an environment of its own, so that its dependencies do not constrain ours."""
    uv, python = _executable("uv"), _SMG_ENVIRONMENT / "bin" / "python"
    if not python.exists():
        print(f"installing SMG {SMG_VERSION} in {_SMG_ENVIRONMENT}", file=sys.stderr)
        _output(uv, "venv", "--python", sys.executable, _SMG_ENVIRONMENT)
    _output(uv, "pip", "install", "--python", python, f"smg=={SMG_VERSION}")
    return python.with_name("smg")


def _executable(name: str | Path) -> Path:
    if found := shutil.which(name):
        return Path(found).absolute()
    raise BenchmarkError(f"found no executable at {name}")


def _output(*command: str | Path) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True)
    except OSError as error:
        raise BenchmarkError(f"cannot run {command[0]}: {error}") from error
    if done.returncode:
        raise BenchmarkError(f"{command[0]} failed:\n{done.stderr.strip()}")
    return done.stdout.strip()
