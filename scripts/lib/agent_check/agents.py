"""How each agent is started, and what the model says to it."""

import json
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tokenway.cli.up import agent_lines

CODEX = "@openai/codex@0.177.3"
CLAUDE_CODE = "@anthropic-ai/claude-code@2.1.358"
SDKS = ["openai-agents==0.28.0", "pydantic-ai-slim[openai]==2.82.0"]
CODEX_SETTINGS = """\
model = "{model}"
model_provider = "tokenway"
check_for_update_on_startup = false

[model_providers.tokenway]
name = "Tokenway"
base_url = "{url}"
wire_api = "responses"
request_max_retries = 0
stream_max_retries = 0

[analytics]
enabled = false

[feedback]
enabled = false

[features]
apps = false
plugins = false
remote_plugin = false
daemon_auto_start = false
daemon_updates = false
"""
CLAUDE_CODE_SWITCHES = (
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1 DISABLE_TELEMETRY=1 DISABLE_ERROR_REPORTING=1"
    " DISABLE_AUTOUPDATER=1"
)
PATCH = '*** Begin Patch\n*** Add File: note.txt\n+a "quoted" \\ line, ø\n*** End Patch\n'


@dataclass(frozen=True)
class Turn:
    says: str
    hears: str = ""  # in the next prompt, if the agent did as it was told
    changes_tools: bool = False  # which stand at the prompt's start


@dataclass(frozen=True)
class Agent:
    command: Callable[[Path, str, Path], list[str | Path]]
    turns: list[Turn]
    answer: str
    only_appends: bool = False  # whether each prompt must begin with the whole of the last one


def install(folder):
    if not (folder / "node_modules/.bin/claude").exists():
        subprocess.run(["uv", "venv", "--quiet", "--allow-existing", folder], check=True)
        subprocess.run(["uv", "pip", "install", "--quiet", "--python", folder, *SDKS], check=True)
        subprocess.run(
            ["npm", "install", "--silent", "--prefix", folder, CODEX, CLAUDE_CODE], check=True
        )


def codex(model, folder, url, home):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(CODEX_SETTINGS.format(model=model, url=url))
    # Its own sandbox does not start in most containers.
    flags = ["--skip-git-repo-check", "--sandbox", "danger-full-access"]
    return [folder / "node_modules/.bin/codex", "exec", *flags, "Do some sums."]


def claude_code(model, folder, url, home):
    """With the lines that `tokenway up` prints."""
    _, export, command, _ = agent_lines(url.removesuffix("/v1"), model, has_key=False)
    flags = "--allowedTools=Bash --permission-mode=default --print 'Do some sums.'"
    script = f'{export} {CLAUDE_CODE_SWITCHES}; exec "$0"/{command} {flags}'
    return ["sh", "-c", script, folder / "node_modules/.bin"]


def sdk(name, mode, folder, url, home):
    return [folder / "bin/python", "-P", Path(__file__).with_name("sdk_loops.py"), name, mode, url]


def calling(name, hears, *, changes_tools=False, **arguments):
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    says = f"<think>\nNow {name}.\n</think>\n\n<tool_call>\n{call}\n</tool_call>"
    return Turn(says, hears, changes_tools)


def commands(count, tool="exec_command", key="cmd"):
    return [
        calling(tool, f"is {n * 1111}", **{key: f"echo is $(({n} * 1111))"})
        for n in range(1, count + 1)
    ]


def programs(count):
    return [
        calling("functions__exec", f"is {n * 1111}", input=f'text("is " + {n} * 1111)')
        for n in range(1, count + 1)
    ]


DONE = Turn("<think>\nThat was all.\n</think>\n\nThe sums are done.")
NO_GOAL = calling("goals__get_goal", '"goal":null')
PRODUCTS = [calling("multiply", f"is {n * 1111}", a=n, b=1111) for n in range(1, 10)]
EDITING = [
    calling("apply_patch", "A note.txt", input=PATCH),
    calling("exec_command", 'A "QUOTED" \\ LINE, ø', cmd="tr a-z A-Z < note.txt"),
    calling("tool_search", "goals__get_goal", changes_tools=True, query="get goal"),
]

# Codex offers other kinds of tool to the models whose names it knows.
AGENTS = {
    "codex": Agent(partial(codex, "tiny"), [*commands(8), NO_GOAL, DONE], "The sums are done."),
    "codex-custom-tools": Agent(
        partial(codex, "gpt-5.5"), [*commands(5), *EDITING, NO_GOAL, DONE], "The sums are done."
    ),
    "codex-code-mode": Agent(
        partial(codex, "gpt-6.2-sol"), [*programs(9), DONE], "The sums are done."
    ),
    # With its own models' names, Claude Code puts more system messages among the others.
    **{
        name: Agent(
            partial(claude_code, model),
            [*commands(9, "Bash", "command"), DONE],
            "The sums are done.",
            only_appends=True,
        )
        for name, model in [("claude-code", "tiny"), ("claude-code-opus", "opus")]
    },
    **{
        f"{name}-{mode}": Agent(
            partial(sdk, name, mode), [*PRODUCTS, Turn('{"last": 9999}')], "last=9999"
        )
        for name in ("agents-sdk", "pydantic-ai")
        for mode in ("whole", "streamed", "stored")
    },
}
