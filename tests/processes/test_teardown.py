import os
import resource
import signal
import sys
from contextlib import ExitStack
from functools import partial

import pytest
import trio

from tests.support.procs import alive, descendants, open_descriptors, read_pid, until
from trio_agents._values.errors import CommandError
from trio_agents.processes import _keeper, _posix, open_command, run_command

# Each starts a descendant, which touches `ready` once it is as hard to end as it will get.
IN_THE_GROUP = {
    "plain": "(touch ready; sleep 300 | cat) &",
    "double-forked": "( (touch ready; exec sleep 300) & ) &",
    "deaf": "(trap '' TERM; touch ready; exec sleep 300) &",
    "still forking": "(trap '' TERM; for i in $(seq 300); do sleep 300 & touch ready; done) &",
}
ESCAPED = {
    "setsid": "setsid sh -c 'touch ready; exec sleep 300' >/dev/null 2>&1 &",
    "deaf, in sessions three deep": """
        trap '' TERM
        setsid sh -c 'setsid sh -c "setsid sleep 300 & touch ready; wait" & wait' &
        trap - TERM""",
    "still forking into new sessions": """
        (trap '' TERM; for i in $(seq 300); do setsid sleep 300 & touch ready; done) &""",
}
ENDINGS = {"success": "exit 0", "failure": "exit 1", "cancellation": "echo cancel; sleep 300"}
READY = "until [ -e ready ]; do sleep 0.005; done"


async def run_until(ending, start, folder):
    with trio.fail_after(20), trio.CancelScope() as scope:
        script = f"{start}\n{READY}\n{ENDINGS[ending]}"
        await run_command(
            script, cwd=folder, check=False, grace=0.03, on_line=lambda _: scope.cancel()
        )
    assert scope.cancelled_caught == (ending == "cancellation")


@pytest.mark.parametrize("ending", ["success", "cancellation"])
@pytest.mark.parametrize("kind", IN_THE_GROUP)
async def test_nothing_in_the_group_is_left(mode, kind, ending, tmp_path, left):
    await run_until(ending, IN_THE_GROUP[kind], tmp_path)
    assert not left()


@pytest.mark.parametrize("ending", ["failure", "cancellation"])
@pytest.mark.parametrize("kind", ESCAPED)
async def test_nothing_that_escaped_the_group_is_left(kind, ending, tmp_path, left):
    await run_until(ending, ESCAPED[kind], tmp_path)
    assert not left()


async def test_the_tree_ends_with_the_command_though_the_block_goes_on(mode, left):
    async with open_command("sleep 300 &", grace=0.03) as command:
        assert await command.wait() == 0
        assert not left()


async def test_cleanup_gets_the_time_it_needs_and_no_more(mode, tmp_path, left):
    # It also prints more than the pipes hold, which nobody is there to read.
    script = """
        trap 'head -c 300000 /dev/zero; head -c 300000 /dev/zero >&2; sleep 0.1; echo ok >>done
              exit' TERM
        echo ready; while :; do sleep 0.01; done"""
    start = trio.current_time()
    with trio.CancelScope() as scope:
        await run_command(script, cwd=tmp_path, grace=30, on_line=lambda _: scope.cancel())
    async with open_command(script, cwd=tmp_path, grace=30) as command:
        await command.lines.receive()
    assert (tmp_path / "done").read_text() == "ok\nok\n"
    assert trio.current_time() - start < 30
    assert not left()


async def test_an_escaped_and_stopped_descendant_is_asked_first_too(tmp_path):
    inner = 'trap "touch done; exit" TERM; touch ready; kill -STOP $$; sleep 300'
    await run_command(f"setsid sh -c '{inner}' & {READY}", cwd=tmp_path)
    assert (tmp_path / "done").exists()


async def test_sigterm_comes_once_and_then_sigkill(mode):
    script = "trap 'echo TERM >&2' TERM; echo ready; while :; do sleep 0.01 & wait; done"
    async with open_command(script, grace=0.3) as command:
        await command.lines.receive()
    assert command.stderr.count(b"TERM\n") == 1
    assert command.returncode == -signal.SIGKILL


async def test_a_server_that_waits_for_the_end_of_stdin_gets_it():
    async with open_command("trap '' TERM; echo ready; cat") as command:
        await command.lines.receive()
    assert command.returncode == 0


async def test_a_pipe_held_by_a_straggler_neither_hangs_nor_loses_output(mode, tmp_path, left):
    script = f"exec 3<&0; setsid sh -c 'touch ready; exec sleep 300' <&3 & {READY}; seq 9000"
    with trio.fail_after(20):
        done = await run_command(script, cwd=tmp_path, stdin=bytes(1 << 20), grace=0.03)
    assert done.stdout.split() == [b"%d" % number for number in range(1, 9001)]
    assert len(left()) == (0 if mode == "subreaper" else 1)


async def test_a_straggler_that_prints_for_ever_does_not_hold_the_call(mode, tmp_path, left):
    with trio.fail_after(20):
        await run_command(f"setsid sh -c 'touch ready; exec yes' & {READY}", cwd=tmp_path, grace=0)
    await until(lambda: not left())


def test_what_outlasts_the_command_gets_a_moment_to_finish_by_itself(monkeypatch):
    sent, rounds = [], iter([{7}, set()])
    monkeypatch.setattr(_keeper, "signal_group", lambda *arguments: sent.append(arguments))
    monkeypatch.setattr(_keeper, "time", type("Frozen", (), {"monotonic": lambda: 0}))
    list(_keeper.sweep(rounds.__next__, 5, exited=True))
    assert sent == []


async def test_cancellation_at_any_early_moment_leaves_nothing(mode, left):
    await run_command(["true"])
    before = open_descriptors()
    for milliseconds in range(0, 40, 4):
        with trio.move_on_after(milliseconds / 1000) as scope:
            await run_command("sleep 300 & sleep 300", grace=0.1)
        assert scope.cancelled_caught
        assert not left()
    assert open_descriptors() <= before


async def test_nothing_starts_in_a_cancelled_scope(mode, tmp_path):
    with trio.CancelScope() as scope:
        scope.cancel()
        await run_command(["touch", tmp_path / "ran"])
    assert not (tmp_path / "ran").exists()


async def test_other_processes_are_left_alone(mode):
    async with trio.open_nursery() as nursery, open_command(["cat"]) as sibling:
        plain = await nursery.start(partial(trio.run_process, ["sleep", "300"], check=False))
        await run_command("sleep 300 & kill 0", check=False)
        await sibling.stdin.send_all(b"still here\n")
        assert await sibling.lines.receive() == b"still here"
        assert plain.returncode is None
        nursery.cancel_scope.cancel()


async def test_a_keeper_that_is_told_to_end_takes_the_tree_along(left):
    async with open_command("setsid sleep 300 & echo $PPID; wait") as command:
        os.kill(int(await command.lines.receive()), signal.SIGTERM)
        assert await command.wait() == -signal.SIGTERM
        assert not left()


async def test_a_stopped_keeper_does_not_hang_the_teardown(left):
    async with open_command("echo $PPID; sleep 300") as command:
        os.kill(int(await command.lines.receive()), signal.SIGSTOP)
    assert not left()


async def test_a_killed_keeper_is_an_error_and_the_group_is_swept(left):
    with pytest.raises(CommandError, match="keeper process") as caught:
        await run_command("sleep 300 & echo so far; kill -9 $PPID; wait", grace=0.1)
    assert (caught.value.returncode, caught.value.stdout) == (None, b"so far\n")
    assert not left()


async def test_a_keeper_that_cannot_run_is_quoted(monkeypatch):
    monkeypatch.setattr(_posix, "KEEPER", "raise SystemExit('out of order')")
    with pytest.raises(CommandError, match=r"keeper.*status 1.*out of order"):
        await run_command(["true"])


async def test_a_host_with_more_descriptors_than_select_takes():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        for _ in range(1030):
            stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        assert (await run_command("echo hi")).stdout == b"hi\n"


async def test_children_are_found_on_a_kernel_that_does_not_list_them(monkeypatch):
    def open_but_for_children(path, mode):
        return open(path.replace("children", "absent"), mode)

    monkeypatch.setattr(_keeper, "open", open_but_for_children, raising=False)
    async with open_command("echo $PPID; cat") as command:
        assert int(await command.lines.receive()) in _keeper.children()
        assert command.pid not in _keeper.children()


HOST = """
import os, signal, sys, time, trio
from trio_agents.processes import _posix, open_command

async def main():
    async with open_command(sys.argv[1], grace=0.05) as command:
        await command.lines.receive()
        if "forked" in sys.argv and (fork := os.fork()) == 0:
            time.sleep(300)
        print(fork if "forked" in sys.argv else 0, file=open("fork", "w"), flush=True)
        if "leaves" not in sys.argv:
            await trio.sleep_forever()

signal.signal(signal.SIGINT, signal.default_int_handler)
_posix.SUBREAPER = "group" not in sys.argv
trio.run(main)
"""


@pytest.mark.parametrize(
    ("how", "number"),
    [
        ("", signal.SIGKILL),
        ("", signal.SIGINT),
        ("group", signal.SIGKILL),
        ("forked", signal.SIGKILL),
        ("forked leaves", None),
    ],
)
async def test_nothing_outlives_the_host(how, number, tmp_path, left):
    start = IN_THE_GROUP["deaf"] if how == "group" else ESCAPED["deaf, in sessions three deep"]
    argv = [sys.executable, "-c", HOST, f"{start}\n{READY}; echo; sleep 300", *how.split()]
    run = partial(trio.run_process, check=False, cwd=tmp_path, start_new_session=True, stderr=-3)
    with trio.fail_after(30):
        async with trio.open_nursery() as nursery:
            host = await nursery.start(run, argv)
            fork = await read_pid(tmp_path / "fork")
            if number:
                assert len(descendants(host.pid)) >= 3
                (os.kill if fork else os.killpg)(host.pid, number)
    if number == signal.SIGKILL:
        await until(lambda: set(left()) <= {fork})
    assert set(left()) <= {fork}
    assert alive(fork) == ("forked" in how)
    assert host.returncode == -(number or 0)
