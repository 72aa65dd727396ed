"""Installs Tokenway as a user would, and has it serve text: `uv run scripts/check_install.py`.

A wheel of the working tree, and a git URL of the last commit, each go into an empty environment
outside the checkout. It needs a package index, and the hub unless the default model is cached.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# Nothing of the checkout, and none of the caller's settings, may reach the installed program.
ENV = {
    name: value
    for name, value in os.environ.items()
    if not name.startswith(("PYTHON", "TOKENWAY_", "VIRTUAL_ENV"))
}
START_SECONDS = 600


def main() -> int:
    with tempfile.TemporaryDirectory(prefix="tokenway-install-") as name:
        folder = Path(name)
        # The wheel is built from the source archive, so a file that either leaves out is missed.
        subprocess.run(["uv", "build", "--quiet", "--out-dir", folder, ROOT], check=True)
        [wheel] = folder.glob("*.whl")
        check("wheel", str(wheel), folder / "from-wheel", [])
        check("git URL", f"git+{ROOT.as_uri()}", folder / "from-git", ["--pair"])
    return 0


def check(label: str, requirement: str, folder: Path, flags: list[str]) -> None:
    venv.create(folder, with_pip=True)
    install = [folder / "bin/pip", "install", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*install, requirement], check=True, cwd=folder, env=ENV)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [folder / "bin/tokenway", "up", "--port", str(port), "--prometheus-port", "0", *flags]
    with subprocess.Popen(command, cwd=folder, env=ENV, stdout=subprocess.DEVNULL) as router:
        try:
            text = ask(f"http://127.0.0.1:{port}", router)
        finally:
            router.terminate()
    if "Paris" not in text or router.returncode != 0:
        sys.exit(f"{label}: the answer was {text!r}, and the exit status {router.returncode}")
    print(f"{label}: {text!r}")


def ask(url: str, router: subprocess.Popen[bytes]) -> str:
    deadline = time.monotonic() + START_SECONDS
    while not is_ready(url):
        if router.poll() is not None or time.monotonic() > deadline:
            sys.exit("tokenway up did not become ready")
        time.sleep(0.2)
    # These are made from files that a wheel could leave out.
    for path in "/", "/openapi.json":
        urllib.request.urlopen(url + path, timeout=60).close()
    question = {"role": "user", "content": "What is the capital of France?"}
    body = json.dumps({"messages": [question], "max_tokens": 16, "temperature": 0}).encode()
    with urllib.request.urlopen(url + "/v1/chat/completions", body, timeout=300) as response:
        return str(json.load(response)["choices"][0]["message"]["content"])


def is_ready(url: str) -> bool:
    try:
        urllib.request.urlopen(url + "/readiness", timeout=10).close()
    except OSError:
        return False
    return True


if __name__ == "__main__":
    sys.exit(main())
