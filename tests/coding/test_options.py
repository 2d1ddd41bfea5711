import inspect
import json

import pytest

from trio_agents import Agent, CompositionError
from trio_agents.coding import Acp, Acpx, ClaudeCode, Codex, Pi, shell_tool
from trio_agents.processes import Sandbox, run_command

pytestmark = pytest.mark.usefixtures("no_keeper")

ACCESS = [
    ("claude", None, "--permission-mode dontAsk --strict-mcp-config --tools Read,Grep,Glob "),
    ("claude", "edit", "acceptEdits --strict-mcp-config --tools Read,Grep,Glob,Edit,Write,"),
    ("claude", "all", "--permission-mode bypassPermissions"),
    ("codex", None, '--sandbox read-only -c approval_policy="never"'),
    ("codex", "edit", "--sandbox workspace-write"),
    ("codex", "all", "--sandbox danger-full-access"),
    ("pi", None, "--no-mcp --tools read,grep,find,ls "),
    ("pi", "edit", "--no-mcp --tools read,grep,find,ls,edit,write "),
    ("pi", "all", "--mode json --no-approve"),
    ("acpx", None, "--approve-reads --non-interactive-permissions deny"),
    ("acpx", "all", "--approve-all"),
]


@pytest.mark.parametrize(("cli", "access", "arguments"), ACCESS)
async def test_access_is_the_clis_own_mode_and_is_least_by_default(fakes, cli, access, arguments):
    fake = fakes[cli]
    await fake.agent(fake.answer("OK"), **({"access": access} if access else {}))("Go")
    assert arguments in " ".join(fake.launches[0].argv)


@pytest.mark.parametrize(
    ("cli", "flag"),
    [("claude", "--setting-sources"), ("codex", "--ignore-rules"), ("pi", "--no-context-files")],
)
async def test_a_folders_own_settings_count_only_when_asked_for(fakes, cli, flag):
    fake = fakes[cli]
    await fake.agent(fake.answer("OK"), fake.answer("OK"))("Go")
    await fake.agent(project_settings=True)("Go")
    assert [flag in launch.argv for launch in fake.launches] == [True, False]


async def test_the_model_and_extra_arguments_are_passed(fake):
    result = await fake.agent(fake.answer("OK"), model="big", extra_args=["--x", "a b"]).run("Go")
    [launch] = fake.launches
    assert (launch.after("--model"), launch.after("--x")) == ("big", "a b")
    assert list(result.usage.by_model) == [f"{fake.wire.provider}:big"]


async def test_acpx_makes_a_named_session_with_the_agent_that_it_is_given(fakes):
    acpx = fakes["acpx"]
    await acpx.agent(acpx.answer("OK"), acpx.answer("OK"), agent="gemini")("Go")
    await acpx.agent(agent="./mine --acp")("Go")
    named, raw = acpx.launches
    assert (named.after("gemini"), raw.after("--agent")) == ("prompt", "./mine --acp")
    ensured = (acpx.folder / "acpx-log/ensured").read_text()
    assert f"gemini sessions ensure --name {named.after('--session')}\n" in ensured
    assert named.after("--session") != raw.after("--session")


async def test_env_replaces_the_environment_and_git_never_waits(claude, monkeypatch):
    monkeypatch.setenv("OURS", "ours")
    monkeypatch.setenv("GIT_EDITOR", "vim")
    steps = ['echo "$OURS,$GIVEN,$GIT_EDITOR,$GIT_TERMINAL_PROMPT" >> seen', *claude.answer("OK")]
    await claude.agent(steps, steps)("Go")
    await claude.agent(env={"PATH": str(claude.folder / "bin"), "GIVEN": "given"})("Go")
    assert (claude.folder / "repo/seen").read_text() == "ours,,true,0\n,given,true,0\n"


async def test_nothing_points_a_cli_at_our_own_folder_or_opens_an_editor(claude, monkeypatch):
    ours = {"PWD": "/", "OLDPWD": "/", "GIT_DIR": "/a", "GIT_INDEX_FILE": "/b", "VISUAL": "vim"}
    for name, value in ours.items():
        monkeypatch.setenv(name, value)
    # From /proc, since a shell mends PWD by itself.
    await claude.agent(["tr '\\0' '\\n' < /proc/$$/environ > seen", *claude.answer("OK")])("Go")
    repo = claude.folder / "repo"
    seen = dict(line.partition("=")[::2] for line in (repo / "seen").read_text().splitlines())
    assert [seen.get(name) for name in ours] == [str(repo), None, None, None, "true"]
    assert seen["GIT_SEQUENCE_EDITOR"] == "true"
    plain = await run_command(["cat", "/proc/self/environ"], cwd=repo)
    assert f"PWD={repo}".encode() in plain.stdout.split(b"\0")


@pytest.mark.parametrize(
    ("cli", "effort", "arguments"),
    [
        ("claude", "max", "--effort max"),
        ("codex", "low", '-c model_reasoning_effort="low"'),
        ("pi", "none", "--thinking off"),
    ],
)
async def test_effort_is_the_clis_own_setting(fakes, cli, effort, arguments):
    fake = fakes[cli]
    await fake.agent(fake.answer("OK"), effort=effort)("Go")
    assert arguments in " ".join(fake.launches[0].argv)


async def test_relative_paths_mean_what_they_did_when_the_agent_was_made(claude, monkeypatch):
    monkeypatch.chdir(claude.folder)
    agent = claude.agent(claude.answer("OK"), cwd="repo", executable="bin/claude")
    monkeypatch.chdir("/")
    assert await agent("Go") == "OK"


@pytest.mark.parametrize(
    ("cls", "options", "message"),
    [
        (Acpx, {"access": "edit"}, "cannot enforce access='edit'. Choose 'read' or 'all'"),
        (Acpx, {"project_settings": False}, "cannot honour project_settings"),
        (Acpx, {"agent": "pi"}, "never asks"),
        (Acpx, {"agent": "npx pi-acp@0.0.34"}, "never asks"),
        (Acpx, {"agent": " "}, "agent="),
        (Acpx, {"effort": "low"}, "no setting for effort='low'. Leave it out"),
        (ClaudeCode, {"effort": "none"}, "Choose from low, medium"),
        (Codex, {"effort": 2000}, "no setting for effort=2000"),
        (Pi, {"sandbox": True}, "sandbox= takes a Sandbox"),
        (ClaudeCode, {"access": "write"}, "Choose 'read' or 'edit' or 'all'"),
        (ClaudeCode, {"model": "--help"}, "model="),
        (ClaudeCode, {"project_settings": "no"}, "True or False"),
        (Codex, {"extra_args": "--oss"}, "list of strings"),
        (Codex, {"env": {"A": 1}}, "'A'"),
        (Pi, {"cwd": None}, "cwd= takes a path"),
        (Pi, {"executable": ["npx", "pi"]}, "executable= takes a path"),
        (Pi, {"grace": -1}, "grace="),
        (Pi, {"max_line": 0}, "max_line="),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(cls, options, message):
    with pytest.raises(CompositionError, match=message):
        cls("coder", **{"cwd": "."} | options)


def test_a_signature_shows_every_option_and_a_copy_takes_them():
    common = inspect.signature(ClaudeCode).parameters
    assert set(inspect.signature(Acpx).parameters) == {*common, "agent"}
    shown = inspect.signature(Acp).parameters
    assert set(shown) == {*common, "command"} - {"executable", "extra_args"}
    assert shown["grace"].default == 5
    copy = Acp("coder", ["agent"], cwd=".", grace=1).replace(model="big")
    assert "cwd" not in inspect.signature(copy).parameters
    assert (copy.model.name, copy.model.grace) == ("big", 1)
    with pytest.raises(TypeError, match="'colour'"):
        copy.replace(colour="red")


def test_no_secret_is_shown():
    agent = Acpx("coder", cwd=".", agent="a --key sk-1", env={"K": "sk-2"}, extra_args=["sk-3"])
    assert repr(agent) == "<Acpx 'coder'>"
    assert "sk-" not in repr(agent.model)
    assert "sk-" not in json.dumps(agent.describe())


def test_a_description_has_the_access_and_the_sandbox():
    sandbox = Sandbox(write=["/usr"], network=True)
    described = json.dumps(Pi("coder", cwd=".", access="edit", sandbox=sandbox).describe())
    assert '"access": "edit"' in described
    assert '"sandbox": {"write": ["/usr"], "hide": [], "network": true}' in described
    shell = shell_tool(".", sandbox=sandbox, env={"KEY": "sk-1"})
    described = json.dumps(Agent("helper", model="ollama:small", tools=[shell]).describe())
    assert '"write": ["/usr"]' in described
    assert "sk-1" not in described


async def test_a_copy_keeps_what_its_original_was_given(claude, monkeypatch):
    monkeypatch.chdir(claude.folder)
    agent = claude.agent(claude.answer("OK"), cwd="repo", extra_args=iter(["--x"]), description="D")
    monkeypatch.chdir("/")
    copy = agent.replace(effort="low")
    assert (await copy("Go"), copy.description) == ("OK", "D")
    assert copy.model.cwd == str(claude.folder / "repo")
    assert {"--x", "--effort"} <= set(claude.launches[0].argv)
