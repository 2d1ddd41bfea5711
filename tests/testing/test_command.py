"""``python -m trio_agents.testing MODEL``, against servers on loopback."""

import ast
import re
import sys
from pathlib import Path

import pytest

from tests.support.server import DROP, KEY, PARK, chat_calls, chat_delta, chat_text, error, serve
from tests.testing.fakes import NAMES, able, environment, forecast, looks_up
from trio_agents.models import OpenAIChat
from trio_agents.testing import __main__ as command

pytestmark = pytest.mark.slow

CHECKS = {
    "streaming": "Count from",
    "tool loop": '"How warm is it in Lima',
    "parallel calls": "both up at once",
    "typed output": "clear in Oslo",
    "typed output with tools": "Look up the weather",
    "image": "What colour",
    "stored continuation": "What is my name",
    "cancelling": "Never mind",
}
ALL_PASSED = dict.fromkeys(CHECKS, "passed")


def table(out):
    rows = {line[:25].strip(): line[25:35].strip() for line in out.splitlines()}
    return {name: verdict for name, verdict in rows.items() if name in CHECKS}


def but(check, reply):
    """An able model, except in one check."""

    def answer(request):
        if CHECKS[check] not in request.body.decode():
            return able(OpenAIChat)(request)
        return reply(request) if callable(reply) else reply

    return answer


@pytest.fixture
def run(monkeypatch, capsys):
    async def run(reply, name=NAMES[OpenAIChat]):
        async with serve(reply, repeat=True) as server:
            for variable, value in environment(server).items():
                monkeypatch.setenv(variable, value)
            status = await command.main(name)
            for request in server.requests:
                if request.parked.is_set():
                    await request.closed.wait()
        run.requests = server.requests
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("cls", NAMES)
async def test_an_able_model_passes_in_each_protocol(run, cls):
    status, out = await run(able(cls), NAMES[cls])
    assert (status, table(out)) == (0, ALL_PASSED), out
    assert "8 of 8 passed." in out
    assert f"Requests: {len(run.requests)}." in out
    assert re.search(r"Cost: (at least )?\$0\.000*[1-9]", out)
    assert sum(request.parked.is_set() for request in run.requests) == 1


@pytest.mark.parametrize("check", CHECKS)
async def test_a_wrong_answer_is_the_models_fault(run, check):
    status, out = await run(but(check, chat_text("Ba", "nana")))
    assert (status, table(out)) == (1, ALL_PASSED | {check: "wrong"}), out
    assert "the model answered badly" in out
    assert "refused" not in out


@pytest.mark.parametrize("check", list(CHECKS)[1:])
async def test_a_refusal_is_given_in_the_providers_words(run, check):
    status, out = await run(but(check, error(400, "Not on a Tuesday")))
    assert (status, table(out)) == (1, ALL_PASSED | {check: "refused"}), out
    assert "Not on a Tuesday" in out
    assert "wrong" not in out


def one_at_a_time(request):
    for city in ("Oslo", "Lima"):
        if f"{city}: " not in request.body.decode():
            return looks_up(OpenAIChat, city)
    return chat_text("17 and 43")


@pytest.mark.parametrize(
    ("check", "reply", "verdict"),
    [
        ("streaming", chat_text("27, 28, 29, 30"), "failed"),
        ("parallel calls", one_at_a_time, "wrong"),
        ("typed output", chat_text(forecast("Oslo", 71, "clear")), "wrong"),
        ("typed output with tools", chat_text(forecast("Lima", 20, "cloudy")), "wrong"),
        ("image", chat_text("Well", finish="length"), "stopped"),
        ("image", chat_text("No", finish="content_filter"), "refused"),
        ("image", error(500, "image input is not supported - hint"), "refused"),
        ("image", error(429, headers={"retry-after": "0"}), "refused"),
        ("image", error(500, headers={"retry-after": "0"}), "failed"),
        ("image", [chat_delta(content="Yellow"), DROP], "failed"),
        ("image", [chat_delta(content="Yellow"), "{not JSON"], "failed"),
    ],
)
async def test_other_ways_not_to_pass(run, check, reply, verdict):
    status, out = await run(but(check, reply))
    assert (status, table(out)) == (1, ALL_PASSED | {check: verdict}), out


@pytest.mark.parametrize(("tokens", "requests"), [(10, 8), (4000, 2)])
async def test_a_model_that_never_stops_calling_is_held_to_the_budget(run, tokens, requests):
    again = chat_calls(("get_weather", {"city": "Lima"}), usage=(tokens, 5))
    _, out = await run(but("tool loop", again))
    assert table(out) == ALL_PASSED | {"tool loop": "stopped"}
    assert sum(CHECKS["tool loop"].encode() in each.body for each in run.requests) == requests
    assert f"Requests: {len(run.requests)}." in out
    assert all(b'tokens":2000' in each.body.replace(b" ", b"") for each in run.requests)


async def test_a_server_that_hangs_is_given_up_on(run, mock_clock):
    async def wait():
        mock_clock.jump(command.SECONDS + 1)

    _, out = await run(but("image", [wait, PARK]))
    assert table(out) == ALL_PASSED | {"image": "stopped"}
    assert "not finished after 300 seconds" in out


async def test_a_bad_key_is_tried_once_and_not_shown(run):
    status, out = await run(error(401, f"Incorrect key {KEY}"))
    assert (status, table(out), len(run.requests)) == (1, {"streaming": "refused"}, 1)
    assert "Incorrect key [hidden]" in out
    assert "skipped" in out


@pytest.mark.parametrize("check", ["image", "typed output"])
@pytest.mark.parametrize("padding", [0, 30, 70, 190, 560])
async def test_a_key_in_an_answer_is_not_shown_even_in_part(run, check, padding):
    _, out = await run(but(check, chat_text("x" * padding, KEY, "x" * 10_000)))
    assert table(out)[check] == "wrong"
    assert KEY[:6] not in out
    assert len(out) < 2000


async def test_a_password_in_an_answer_is_not_shown_either(run, monkeypatch):
    monkeypatch.setenv("GATEWAY_URL", "https://ann:invented-words@localhost/v1")
    _, out = await run(but("image", chat_text("You sent invented-words")))
    assert "You sent [hidden]" in out


@pytest.mark.parametrize("reply", [chat_text, lambda words: error(400, words)])
async def test_the_other_side_cannot_drive_the_terminal_or_forge_a_row(run, reply):
    _, out = await run(
        but("image", reply("Sí\x1b[2J\x9b\u202e\r\n" + "image".ljust(25) + "passed"))
    )
    assert table(out)["image"] != "passed"
    assert "Sí" in out
    assert out.replace("\n", "").isprintable()


async def test_a_request_that_the_library_will_not_send(run, monkeypatch):
    monkeypatch.setattr(command, "SETTINGS", command.Settings(hosted=["code_execution"]))
    status, out = await run(able(OpenAIChat))
    assert (status, table(out), run.requests) == (1, {"streaming": "not sent"}, [])


@pytest.mark.parametrize(("name", "fix"), [("gpt-4o", "openai"), ("local:/no/such", "GGUF")])
async def test_a_bad_name_is_explained(run, name, fix):
    status, out = await run(able(OpenAIChat), name)
    assert (status, table(out)) == (1, {})
    assert fix in out


async def test_a_model_with_no_price_is_not_called_free(run):
    status, out = await run(able(OpenAIChat), "openai-chat:unheard-of")
    assert status == 0
    assert "Cost: unknown." in out


async def test_a_cancelled_request_makes_the_cost_a_lower_bound_even_if_the_rest_were_free(run):
    def free(request):
        steps = able(OpenAIChat)(request)
        if PARK not in steps:
            steps[-2]["usage"]["cost"] = 0
        return steps

    _, out = await run(free)
    assert "Cost: at least $0.0000." in out


async def test_it_works_without_the_prices_extra(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "genai_prices", None)
    status, out = await run(able(OpenAIChat))
    assert status == 0
    assert "Cost: unknown." in out
    assert "[prices]" in out


def test_it_keeps_to_the_public_api():
    for node in ast.walk(ast.parse(Path(command.__file__).read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not re.search(r"[ .]_", ast.unparse(node))
