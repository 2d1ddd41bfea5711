"""Files that the library reads: its recordings and audit logs, users' code, and CLIs' settings."""

import contextlib
import functools
import json
import tempfile
from pathlib import Path

import trio

from tests.fuzz.oracle import as_lines, as_text, run
from trio_agents import Agent, AgentError, CompositionError, ProviderError, ToolCall, ToolError
from trio_agents._agent.live_calls import LiveCalls, decide, witnessed
from trio_agents.coding._clis.codex import _refuse_rules_that_allow
from trio_agents.coding._clis.needs import needs_of
from trio_agents.coding._workspace.text import FileText
from trio_agents.coding._worktrees.changes import _unquoted, _with_line_ends_of
from trio_agents.middleware import Audit
from trio_agents.testing import ScriptedModel, recording

CODE = [
    b"one\r\ntwo\nthree",
    b"caf\xe9 = 1\rtwo\r",
    *["\ufeffone\r\ntwo\r\n".encode(encoding) for encoding in ("utf-8", "utf-16-le", "utf-32-be")],
]
SETTINGS = [
    b'{"env": {"CLAUDE_CODE_USE_VERTEX": "1"}, "apiKeyHelper": "echo $A", "model": "a/{env:B}"}',
    b'{"defaultProvider": "own", "providers": {"own": {"apiKey": "OWN_KEY"}}}',
    b'profile = "p"\n[profiles.p]\nmodel_provider = "own"\n[model_providers.own]\nenv_key = "KEY"',
]
RULES = [
    b'# prefix_rule\nprefix_rule(pattern=["rm"], decision = "forbidden")\n',
    b"prefix_rule(pattern=['ls'])\nprefix_rule(pattern=['git'], decision='prompt')",
]


@contextlib.contextmanager
def file_with(data):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "file")
        path.write_bytes(data)
        yield path


async def add(n: int) -> int:
    return n + 1


async def converse(**options):
    busy = ProviderError("Busy.", status=503)
    model = ScriptedModel(ToolCall("add", {"n": 1}), busy, ToolCall("add", {"n": 2}), "It is 3.")
    async with Agent("a", model=model, tools=[add]).retry(2).session("Hi", **options) as session:
        async for event in session:
            as_text(event.to_jsonable())
        await session.result()


async def replay(path, program):
    with recording(path, "replay"):
        await program()


def recorded(data, program=converse):
    """It is refused, or it replays, or the run says how it differs."""
    with file_with(data) as path:
        try:
            run(replay, path, program)
        except AgentError:
            pass
        except AssertionError as error:
            assert str(path) in str(error)
        except Exception:
            if b"trio_agents.ProviderError" in data and data.count(b'"error"') == 1:
                raise  # or else it is a recorded failure, which can be of any class


def recordings(program=converse):
    async def record(path):
        with recording(path, "record"):
            await program()

    with file_with(b"") as path:
        run(record, path)
        return [as_lines([json.loads(path.read_bytes())])]


class Cli(ScriptedModel):
    """It asks about a tool of its own, and calls ours, in the middle of a request."""

    async def respond(self, request, emit):
        own, ours = ToolCall("shell", {"command": "ls"}, "a"), ToolCall("add", {"n": 1}, "b")
        await witnessed("asked", own, decide(own))
        with LiveCalls(["add"]) as calls:
            await witnessed("called", ours, calls.run(ours, trio.CancelScope()))
        return await super().respond(request, emit)


async def code():
    await Agent("a", model=Cli("It is 2."), tools=[add]).run("Hi", approver=bool)


def write_log(path):
    trio.run(functools.partial(converse, middleware=[Audit(path, "key")]))  # it needs a thread


@functools.cache
def logs():
    with file_with(b"") as path:
        write_log(path)
        return [path.read_bytes()]


def audited(data):
    """Only the first lines of the true log pass, and more can be written after anything."""
    with file_with(data) as path:
        try:
            Audit.verify(path, "key")
        except ValueError as error:
            assert "line" in str(error)
            is_sound = False
        else:
            lines = [line.removeprefix(b"\xef\xbb\xbf").rstrip(b"\r") for line in data.split(b"\n")]
            lines = list(filter(None, lines))
            entries = [json.loads(line)["type"] for line in lines]
            true = [json.loads(line)["type"] for line in logs()[0].splitlines()]
            assert entries == true[: len(entries)]
            is_sound = True
        write_log(path)
        assert path.read_bytes().startswith(data)
        if is_sound:
            Audit.verify(path, "key")


def edited(data):
    """A model that writes back what it was shown changes nothing that it can see."""
    try:
        text = FileText.of(data)
    except ValueError:
        return
    text.shown.encode()  # so it can be sent
    with contextlib.suppress(ToolError):
        if "two" in text.shown:
            assert text.edited("two", "two", everywhere=True) == data
        if "\r" not in text.shown and not text.shown.startswith("\ufeff"):
            assert text.rewritten(text.shown) == data


def patched(data):
    """A file whose line ends git has converted gets its own back. And any name can be unquoted."""
    _unquoted(data.decode(errors="surrogateescape"))
    converted = data.replace(b"\r\n", b"\n")
    with file_with(data) as old, file_with(converted) as new:
        kept = _with_line_ends_of(old, new)
    if b"\0" not in data and b"\r\r\n" not in data:
        assert (kept or converted) == data


def configured(data):
    """Whatever a CLI's settings hold, it is for the CLI to complain."""
    with file_with(data) as path:
        for name in "settings.json", "models.json", "config.toml":
            path.with_name(name).symlink_to(path)
        homes = "HOME", "CLAUDE_CONFIG_DIR", "CODEX_HOME", "PI_CODING_AGENT_DIR"
        for program in "claude", "codex", "pi":
            needs = needs_of(program, None, [], dict.fromkeys(homes, str(path.parent)))
            assert "*" not in needs.variables.split()  # which would give it every key


def ruled(data):
    """Codex's rules are refused or not. Whatever comes before it, one that allows is refused."""

    def is_refused(text):
        with file_with(text) as path:
            (rules := path.with_name("rules")).mkdir()
            path.rename(rules / "a.rules")
            try:
                _refuse_rules_that_allow({"name": {"dotCodexFolder": str(path.parent)}})
            except CompositionError:
                return True
        return False

    is_refused(data)
    assert is_refused(data + b'\nprefix_rule(pattern=["ls"])')


TARGETS = {
    "rules": (ruled, lambda: RULES),
    "recording": (recorded, recordings),
    "recorded-calls": (functools.partial(recorded, program=code), lambda: recordings(code)),
    "audit": (audited, logs),
    "edit": (edited, lambda: CODE),
    "line-ends": (patched, lambda: [*CODE, rb'"caf\303\251\t\"x\""']),
    "settings": (configured, lambda: SETTINGS),
}
