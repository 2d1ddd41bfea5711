"""Everything that a command is kept from here is a file or a server that the test itself made."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import trio

from tests.support.procs import needs_sandbox, until
from trio_agents import CommandError, CompositionError
from trio_agents.processes import Sandbox, open_command, run_command

pytestmark = pytest.mark.slow

CONNECT = """
import ast, socket, sys
address = ast.literal_eval(sys.argv[1])
socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET).connect(address)
"""


@pytest.fixture
def folder():
    """A folder outside /tmp, which a sandbox would empty whatever its rules."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        (Path(name) / "work").mkdir()
        yield Path(name)


async def connects(address, sandbox, cwd=None):
    command = [sys.executable, "-IS", "-c", CONNECT, repr(address)]
    done = await run_command(command, sandbox=sandbox, cwd=cwd, check=False)
    assert done.returncode == 0 or b"[Errno" in done.stderr
    return done.returncode == 0


@needs_sandbox
async def test_it_writes_only_where_it_may(folder):
    (folder / "theirs").write_text("old")
    (folder / "work/link").symlink_to(folder / "theirs")
    script = "echo x > made; echo x > ../made; echo x > link; chmod 0 ../theirs; cat ../theirs"
    done = await run_command(script, cwd=folder / "work", sandbox=Sandbox(write=[folder / "work"]))
    assert done.stderr.count(b"Read-only file system") == 3
    assert done.stdout == b"old"
    assert sorted(path.name for path in folder.iterdir()) == ["theirs", "work"]
    assert (folder / "work/made").exists()


@needs_sandbox
async def test_it_has_no_capabilities_and_a_tmp_of_its_own(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/given").write_text("given\n")
    script = "cat given; touch made; touch ../made && grep CapEff /proc/self/status"
    done = await run_command(script, cwd=tmp_path / "work", sandbox=Sandbox())
    assert done.stdout == b"given\nCapEff:\t0000000000000000\n"
    assert not list(tmp_path.rglob("made"))


@needs_sandbox
async def test_the_nearest_rule_wins(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))
    (folder / "work/config").mkdir()
    for name in ("key", "work/config/key"):
        (folder / name).write_text("secret")
    sandbox = Sandbox(write=["~/work"], hide=["~", "~/work/config/key", "~/absent"])
    script = "cat ../key config/key; mv config moved; touch made config/made; ls .."
    done = await run_command(script, cwd=folder / "work", sandbox=sandbox)
    assert done.stdout == b"work\n"
    assert (folder / "work/config/key").read_text() == "secret"
    assert len(list(folder.rglob("made"))) == 2


@needs_sandbox
async def test_credentials_are_hidden_unless_they_are_named(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("KUBECONFIG", f"{folder}/cluster")
    monkeypatch.setenv("NETRC", os.devnull)
    names = [".ssh/id", ".aws/credentials", ".codex/auth.json", ".config/gh/hosts.yml", ".netrc"]
    names += ["cluster", ".ssh/known_hosts", ".codex/worktrees/a/code", "notes"]
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{name}\n")

    async def seen(cwd=folder, **rules):
        command = ["cat", *(folder / name for name in names)]
        done = await run_command(command, cwd=cwd, sandbox=Sandbox(**rules), check=False)
        return done.stdout.decode().split()

    assert await seen() == await seen(write=["~"], read=["~/.config"]) == ["notes"]
    assert await seen(read=["~/.aws", "~/.ssh/known_hosts"]) == [names[1], names[6], "notes"]
    assert await seen(read=["~/.aws"], hide=["~/.aws"]) == ["notes"]
    assert await seen(cwd=folder / ".codex/worktrees/a") == names[-2:]
    with pytest.raises(CommandError, match=r"Sandbox\(read=\)"):
        await run_command("echo > /dev/null && ! cat ~/.netrc && cat ~/.ssh/id", sandbox=Sandbox())


@needs_sandbox
async def test_hooks_and_settings_in_a_writable_folder_stay_as_they_are(folder):
    names = [".git/hooks/pre-commit", ".git/config", ".claude/settings.json", "data/given"]
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("old")
    script = f"for each in {' '.join(names)} .git/index; do echo new > $each; done; mv .git a"
    sandbox = Sandbox(write=[folder], read=[folder / "data"])
    await run_command(script, cwd=folder, sandbox=sandbox, check=False)
    assert [(folder / name).read_text() for name in names] == ["old"] * 4
    assert (folder / ".git/index").exists()
    await run_command(script, cwd=folder, sandbox=Sandbox([folder, folder / names[1]]), check=False)
    assert (folder / ".git/config").read_text() == "new\n"


@needs_sandbox
async def test_the_hosts_loopback_takes_network():
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert not await connects(server.getsockname(), Sandbox())
        assert await connects(server.getsockname(), Sandbox(network=True))


@needs_sandbox
@pytest.mark.parametrize("place", ["/tmp", "/run"])
async def test_a_unix_socket_of_the_host_is_out_of_reach(place):
    if not os.access(place, os.W_OK):
        pytest.skip(f"this user cannot make a socket in {place}")
    with tempfile.TemporaryDirectory(dir=place) as name, socket.socket(socket.AF_UNIX) as server:
        server.bind(f"{name}/socket")
        server.listen()
        assert await connects(f"{name}/socket", None)
        assert not await connects(f"{name}/socket", Sandbox(network=True), cwd=place)


@needs_sandbox
async def test_our_keys_are_in_no_environment_that_it_can_read(monkeypatch):
    monkeypatch.setenv("SOME_KEY", "sk-dummy")
    monkeypatch.setenv("LC_TIME", "C")
    done = await run_command("cat /proc/[0-9]*/environ", sandbox=Sandbox())
    assert b"LC_TIME=C" in done.stdout
    assert b"PATH=" in done.stdout
    assert b"sk-dummy" not in done.stdout
    done = await run_command("echo $GIVEN$HOME", env={"GIVEN": "given"}, sandbox=Sandbox())
    assert done.stdout == b"given\n"


@needs_sandbox
async def test_a_program_and_the_files_that_it_is_given_are_found_in_tmp(tmp_path):
    (tmp_path / "program").write_text('#!/bin/sh\ncat "$1" -; exit 3')
    (tmp_path / "program").chmod(0o755)
    (tmp_path / "input").write_text("one ")
    command = [tmp_path / "program", tmp_path / "input"]
    done = await run_command(command, stdin=b"two", sandbox=Sandbox(), check=False)
    assert (done.returncode, done.stdout) == (3, b"one two")


@needs_sandbox
async def test_a_command_has_its_grace_and_its_tree_is_ended(mode, left, tmp_path):
    # The trap comes last: a child that is forked under it would swallow the one SIGTERM.
    script = (
        "setsid sleep 300 & sleep 300 & trap 'sleep 0.1; : > tidied; exit' TERM; echo ready; wait"
    )
    options = {"cwd": tmp_path, "env": os.environ, "sandbox": Sandbox(write=[tmp_path])}
    # Only a subreaper finds the process that left its group. For the others it dies with the rest.
    async with open_command(script, grace=60 if mode == "subreaper" else 1, **options) as command:
        assert await command.lines.receive() == b"ready"
        assert len(left()) > 2
    assert (tmp_path / "tidied").exists()
    await until(lambda: not left())


@needs_sandbox
async def test_an_orphan_is_asked_to_stop_too(left, tmp_path):
    orphan = "sleep 300 & trap ': > tidied; exit' TERM; : > ready; wait"
    script = f'setsid sh -c "{orphan}" & until [ -e ready ]; do sleep 0.01; done'
    sandbox = Sandbox(write=[tmp_path])
    await run_command(script, cwd=tmp_path, env=os.environ, grace=20, sandbox=sandbox)
    assert (tmp_path / "tidied").exists()
    assert left() == []


@needs_sandbox
async def test_the_tree_ends_when_its_owner_is_killed(left):
    program = """
import os, trio
from trio_agents.processes import Sandbox, run_command
script = "trap '' TERM; setsid sleep 300 & echo ready; sleep 300"
options = {"env": os.environ, "grace": 0.1, "sandbox": Sandbox()}
trio.run(lambda: run_command(script, on_line=lambda line: print(line, flush=True), **options))
"""
    owner = await trio.lowlevel.open_process(
        [sys.executable, "-c", program], stdout=subprocess.PIPE
    )
    async with owner.stdout:
        assert (await owner.stdout.receive_some()).startswith(b"ready")
        owner.send_signal(signal.SIGKILL)
        await owner.wait()
    await until(lambda: not left())


@needs_sandbox
async def test_a_missing_program_or_folder_is_the_usual_error(tmp_path):
    with pytest.raises(CommandError, match="'no-such-program' was not found") as caught:
        await run_command(["no-such-program"], sandbox=Sandbox(), check=False)
    assert isinstance(caught.value.__cause__, FileNotFoundError)
    with pytest.raises(CommandError, match="there is no folder"):
        await run_command("true", cwd=tmp_path / "absent", sandbox=Sandbox())
    with pytest.raises(CommandError, match="absent', which does not exist"):
        await run_command("true", sandbox=Sandbox(write=[tmp_path / "absent"]))


@needs_sandbox
async def test_a_writable_path_that_became_a_link_is_refused(folder):
    sandbox = Sandbox(write=[folder / "work/out"])
    (folder / "work/out").symlink_to(folder)
    with pytest.raises(CommandError, match="become a link"):
        await run_command("true", sandbox=sandbox)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("missing", "Install bubblewrap"),
        ("writable", "outside the folders that it may write"),
        ("failing", "could not be set up: 'bwrap: No permissions'"),
        ("macOS", "only on Linux"),
    ],
)
async def test_what_cannot_be_confined_is_not_run(fault, message, tmp_path, monkeypatch):
    touch = shutil.which("touch")
    monkeypatch.setenv("PATH", str(tmp_path))
    if fault != "missing":
        (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions' >&2; exit 1")
        (tmp_path / "bwrap").chmod(0o755)
    if fault == "macOS":
        monkeypatch.setattr(sys, "platform", "darwin")
    sandbox = Sandbox(write=[tmp_path] if fault == "writable" else [])
    with pytest.raises(CommandError, match=message):
        await run_command([touch, tmp_path / "ran"], sandbox=sandbox, check=False)
    assert not (tmp_path / "ran").exists()


async def test_a_sandbox_is_a_checked_value(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert {Sandbox(write=["."])} == {Sandbox(write=(tmp_path,))}
    for options in ({"write": "."}, {"hide": tmp_path}, {"hide": [""]}, {"network": "no"}):
        with pytest.raises(CompositionError, match="Sandbox"):
            Sandbox(**options)
    with pytest.raises(CompositionError, match="sandbox= takes a Sandbox"):
        await run_command("true", sandbox=True)
