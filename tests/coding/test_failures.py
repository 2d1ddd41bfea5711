import json
import os
import sys

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.coding.fakes import HANG, WIRES
from tests.support.procs import alive, marked, read_pid, until
from trio_agents import AgentError, CommandError, IncompleteResponse, ProviderError, Refusal
from trio_agents._nursery import open_nursery
from trio_agents.coding._clis.arguments import CliOptions

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_keeper")]

# It is in a session of its own, its parent is gone, and it holds the CLI's pipes.
STRAGGLER = (
    "(setsid sh -c 'echo $$ > pid; exec sleep 300' &); until [ -s pid ]; do sleep 0.01; done"
)


# No dialect has a part in ending a launch, so each way of ending is tried with one of them.
async def test_nothing_outlives_a_launch_that_succeeds(fakes, mark):
    fake = fakes["acpx"]
    assert await fake.agent([STRAGGLER, *fake.answer("OK")])("Go") == "OK"
    assert not alive(await read_pid(fake.folder / "repo/pid"))
    assert marked(mark) == []


@pytest.mark.parametrize(
    ("cli", "steps", "message"),
    [
        ("claude", ["echo Segfault"], "no answer.\n.*Segfault"),
        ("codex", ["echo '{\"type\": '", HANG], "not JSON"),
        ("pi", ["exit 1"], "status 1"),
    ],
)
async def test_nothing_outlives_a_launch_that_fails(fakes, mark, cli, steps, message):
    fake = fakes[cli]
    with pytest.raises(CommandError, match=message):
        await fake.agent([STRAGGLER, *steps])("Go")
    assert not alive(await read_pid(fake.folder / "repo/pid"))
    assert marked(mark) == []


async def test_nothing_outlives_a_launch_that_is_cancelled(fake, mark):
    async with open_nursery() as nursery:
        nursery.start_soon(fake.agent([STRAGGLER, "sleep 300 | cat & sleep 300"]), "Go")
        pid = await read_pid(fake.folder / "repo/pid")
        nursery.cancel_scope.cancel()
    assert not alive(pid)
    assert marked(mark) == []


@pytest.mark.parametrize(("grace", "cleanup", "finishes"), [(20, 0.2, True), (0.05, 3, False)])
async def test_a_cli_has_its_grace_to_clean_up_and_no_more(claude, mark, grace, cleanup, finishes):
    trap = f"trap 'sleep {cleanup}; : > clean; exit' TERM"
    async with open_nursery() as nursery:
        nursery.start_soon(
            claude.agent(["sleep 300 &", trap, STRAGGLER, "wait"], grace=grace), "Go"
        )
        await read_pid(claude.folder / "repo/pid")
        nursery.cancel_scope.cancel()
    assert (claude.folder / "repo/clean").exists() == finishes
    assert marked(mark) == []


async def test_a_line_of_twenty_megabytes_is_read_and_the_limit_is_named(claude):
    big = [
        'printf \'{"type": "user", "pdf": "\'',
        r"head -c 20000000 /dev/zero | tr '\0' x",
        "echo '\"}'",
    ]
    claude.install(*[[*big, *claude.answer("OK")]] * 2)
    assert await claude.agent()("Go") == "OK"
    with pytest.raises(CommandError, match=r"1,000 bytes.*max_line"):
        await claude.agent(max_line=1000)("Go")


async def test_endless_text_is_stopped(fakes):
    pi = fakes["pi"]
    with pytest.raises(CommandError, match=r"5,000 characters.*max_line"):
        await pi.agent([f"yes '{json.dumps(pi.wire.say('x' * 100)[0])}'"], max_line=5000)("Go")


async def test_the_end_of_a_long_stderr_explains_a_failure(claude):
    steps = ["yes noise | head -c 1000000 >&2", "echo cannot open settings >&2", "exit 1"]
    with pytest.raises(
        CommandError, match=r"(?s)^coder: .*status 1.*cannot open settings$"
    ) as caught:
        await claude.agent(steps)("Go")
    assert caught.value.returncode == 1
    assert caught.value.stderr.endswith(b"cannot open settings\n")
    assert len(caught.value.stderr) <= 65536
    assert len(str(caught.value)) < 3000


async def test_unknown_events_and_banners_are_skipped(fake):
    extra = [{"type": "rate_limit_event", "rate_limit_info": {"status": "allowed"}}]
    extra += [{"type": "made_up"}, "echo", "echo Update available"]
    *before, last = fake.answer("OK")
    assert await fake.agent([*extra, *before, *extra, last, *extra])("Go") == "OK"


async def test_a_reported_failure_is_an_error_whatever_the_exit_status(fake):
    with pytest.raises(ProviderError, match="quota used up"):
        await fake.agent([*fake.wire.fail("quota used up"), "exit 0"])("Go")


async def test_text_without_proof_of_success_is_no_answer(fake):
    with pytest.raises(IncompleteResponse) as caught:
        await fake.agent([*fake.wire.start(), *fake.wire.say("Half")])("Go")
    assert caught.value.continuation.messages[-1].text == "Half"
    assert caught.value.retryable


@pytest.mark.parametrize(("status", "retryable"), [(429, True), (529, True), (401, False)])
async def test_an_outage_behind_a_cli_is_retryable_but_is_not_launched_again(
    claude, status, retryable
):
    with pytest.raises(ProviderError) as caught:
        await claude.agent(claude.wire.end("No", is_error=True, api_error_status=status))("Go")
    error = caught.value
    assert (error.status, error.retryable, error.usage.requests) == (status, retryable, 1)


async def test_an_answer_does_not_excuse_a_bad_exit(fake):
    with pytest.raises(CommandError, match="status 3") as caught:
        await fake.agent([*fake.answer("OK"), "exit 3"])("Go")
    assert caught.value.usage.input_tokens == 100


@pytest.mark.parametrize(
    ("cli", "ending", "error"),
    [
        ("claude", {"stop_reason": "max_tokens"}, IncompleteResponse),
        ("claude", {"stop_reason": "refusal"}, Refusal),
        ("claude", {"subtype": "error_max_turns"}, ProviderError),
        ("pi", {"stopReason": "length"}, IncompleteResponse),
        ("pi", {"stopReason": "toolUse"}, IncompleteResponse),
        ("pi", {"stopReason": "aborted"}, ProviderError),
        ("acpx", {"stop": "max_tokens"}, IncompleteResponse),
        ("acpx", {"stop": "cancelled"}, IncompleteResponse),
        ("acpx", {"stop": "refusal"}, Refusal),
    ],
)
async def test_an_answer_that_was_cut_short_is_an_error(fakes, cli, ending, error):
    with pytest.raises(error):
        await fakes[cli].agent(fakes[cli].wire.end("Half", **ending))("Go")


async def test_a_cli_may_recover_from_an_error_by_itself(fakes):
    codex, pi = fakes["codex"], fakes["pi"]
    assert (
        await codex.agent([{"type": "error", "message": "Retrying"}, *codex.answer("A")])("Go")
        == "A"
    )
    assert await pi.agent([*pi.wire.fail("overloaded"), *pi.answer("B")])("Go") == "B"


async def test_acpx_may_deny_its_agent_and_still_answer(fakes):
    acpx = fakes["acpx"]
    steps = [*acpx.wire.start(), *acpx.wire.fail("Permission denied"), *acpx.wire.say("I may not.")]
    assert await acpx.agent([*steps, *acpx.wire.end(""), "exit 5"])("Go") == "I may not."


async def test_an_acp_agent_that_edits_without_asking_is_stopped(fakes):
    acpx = fakes["acpx"]
    edit = [*acpx.wire.start(), *acpx.wire.call("write", "done", kind="edit")]
    with pytest.raises(CommandError, match="without asking"):
        await acpx.agent([*edit, HANG], [*edit, *acpx.wire.end("")])("Go")
    assert await acpx.agent(access="all")("Go") == ""


async def test_acpx_is_stopped_at_a_command_and_at_a_read_outside_cwd(fakes):
    acpx = fakes["acpx"]
    ran = [*acpx.wire.start(), *acpx.wire.call("rm -r src", "", kind="execute")]
    call = {"toolCallId": "c", "kind": "read", "locations": [{"path": "../key"}]}
    ask = {"id": 0, "method": "session/request_permission", "params": {"toolCall": call}}
    with pytest.raises(CommandError, match="ran a command without asking"):
        await acpx.agent([*ran, *acpx.answer("")], [*acpx.wire.start(), ask, *acpx.answer("")])(
            "Go"
        )
    with pytest.raises(CommandError, match="read outside cwd"):
        await acpx.agent()("Go")


async def test_a_missing_cli_names_what_to_install(fake):
    with pytest.raises(CommandError, match=f"npm install -g .*{fake.wire.executable}") as caught:
        await fake.agent()("Go")
    assert caught.value.usage.requests == 0


async def test_a_missing_folder_is_named(fake):
    with pytest.raises(CommandError, match=r"no folder .*nowhere") as caught:
        await fake.agent([], cwd=fake.folder / "nowhere")("Go")
    assert "npm" not in str(caught.value)


def _damaged(draw, value):
    if draw(st.integers(0, 9)) == 0:
        return draw(st.sampled_from([None, -1, 1.5, True, "x", [], [None], {}, {"a": []}]))
    if isinstance(value, dict):
        return {key: _damaged(draw, item) for key, item in value.items()}
    return [_damaged(draw, item) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize("wire", WIRES.values(), ids=WIRES)
@settings(max_examples=25)
@given(st.data())
def test_events_of_the_wrong_shape_raise_nothing_untyped(wire, data):
    dialect = wire.cls._dialect(CliOptions())
    events = [*wire.start(), *wire.say("A"), *wire.call("ls", "b"), *wire.fail("c"), *wire.end("A")]
    for event in events:
        try:
            list(dialect.read({key: _damaged(data.draw, item) for key, item in event.items()}))
        except AgentError:
            return
    assert dialect.answer is None or isinstance(dialect.answer, str)


async def test_the_files_among_a_clis_arguments_do_not_outlast_a_host_that_is_killed(
    fakes, tmp_path, monkeypatch
):
    (temp := tmp_path / "temp").mkdir()
    monkeypatch.setenv("TMPDIR", str(temp))
    fakes["pi"].install([": > started", HANG])
    agent = "trio_agents.coding.Pi('pi', cwd='.', instructions='Be brief.')"
    program = f"import trio, trio_agents.coding; trio.run({agent}, 'Go')"
    host = await trio.lowlevel.open_process([sys.executable, "-c", program], cwd=tmp_path)
    try:
        await until((tmp_path / "started").exists)
        assert len(os.listdir(temp)) == 2
    finally:
        host.kill()
        await host.wait()
    await until(lambda: not os.listdir(temp))
