"""``python -m trio_agents.testing MODEL``: try a real model, and say what works.

Each check is a small program that a user could have written, so this file keeps to the public API.
A check can go amiss for two very different reasons. The provider may refuse our request, which is
worth a bug report. Or it may take the request, and the model answer badly, which is not.
"""

import argparse
import io
import json
import os
import re
import struct
import sys
import zlib
from collections.abc import Awaitable, Callable
from typing import Literal

import attrs
import trio

from trio_agents import (
    Agent,
    AgentError,
    Budget,
    BudgetExceeded,
    Continuation,
    File,
    IncompleteResponse,
    Middleware,
    OutputError,
    ProviderError,
    Refusal,
    Settings,
    Token,
    Usage,
    stage,
)
from trio_agents.messages import AssistantMessage
from trio_agents.middleware import Prices
from trio_agents.models import Model

# These bind each check. A budget in dollars would turn away every model that has no listed price.
BUDGET = Budget(requests=8, tokens=6000)
SECONDS = 300
SETTINGS = Settings(max_tokens=2000)  # with room for a model that reasons first
LONGEST_WORDS = 600

MEANINGS = {
    "wrong": "The provider took the request, and the model answered badly.",
    "refused": "The provider turned the request down.",
    "not sent": "The library turned the request down.",
    "stopped": "The check ran into its limit on requests, tokens or time.",
    "failed": "The server, the connection or the library is at fault.",
}


class Unmet(Exception):
    """Every request of a check was answered, but not as it should have been."""

    def __init__(self, words: str, verdict: str = "wrong") -> None:
        super().__init__(words)
        self.verdict = verdict


def expect(answer: str, *words: str) -> None:
    if not all(word.lower() in answer.lower() for word in words):
        raise Unmet(f"Expected {' and '.join(words)}, and got: {answer}")


# The checks


@attrs.frozen
class Weather:
    city: str
    degrees: int
    sky: Literal["clear", "cloudy"]


@attrs.frozen
class Forecast:
    """Nested, and with an optional field, since providers differ in the schemas that they take."""

    cities: list[Weather]
    warning: str | None = None


async def get_weather(city: str) -> str:
    """Get the weather in one city."""
    degrees = 17 if "oslo" in city.lower() else 43  # which no model would guess for Lima
    return f"{city}: {degrees} degrees, cloudy"


async def streaming(agent: Agent) -> None:
    async with agent.session("Count from 1 to 30 in digits, with commas between.") as session:
        pieces = [event.text async for event in session if isinstance(event, Token)]
    expect("".join(pieces), "28", "29")
    if len(pieces) == 1:
        raise Unmet("The whole answer came in one piece.", "failed")


async def tool_loop(agent: Agent) -> None:
    expect(await agent.replace(tools=[get_weather])("How warm is it in Lima now?"), "43")


async def parallel_calls(agent: Agent) -> None:
    prompt = "How warm is it in Oslo and in Lima now? Look both up at once."
    result = await agent.replace(tools=[get_weather]).run(prompt)
    replies = [each for each in result.continuation.messages if isinstance(each, AssistantMessage)]
    if not any(len(reply.tool_calls) > 1 for reply in replies):
        raise Unmet(f"Expected two calls in one turn, and got: {result.output}")
    expect(result.output, "17", "43")


async def typed_output(agent: Agent) -> None:
    answer: object = await agent.replace(output=Forecast)("It is 17 degrees and clear in Oslo.")
    expect(repr(answer), "Oslo", "degrees=17", "clear")


async def typed_output_with_tools(agent: Agent) -> None:
    agent = agent.replace(output=Forecast, tools=[get_weather])
    expect(repr(await agent("Look up the weather in Lima.")), "degrees=43", "cloudy")


async def image(agent: Agent) -> None:
    expect(await agent(["What colour is this image?", yellow_square()]), "yellow")


async def stored_continuation(agent: Agent) -> None:
    # With a call in it, since that is where providers keep state that must come back unchanged.
    agent = agent.replace(tools=[get_weather])
    first = await agent.run("My name is Ottoline. How warm is it in Lima now?")
    stored = json.dumps(first.continuation.to_jsonable())
    loaded = Continuation.from_jsonable(json.loads(stored))
    expect((await agent.run("What is my name?", continuation=loaded)).output, "Ottoline")


async def cancelling(agent: Agent) -> None:
    async with agent.session("Tell a story of 300 words.") as session:
        async for event in session:
            if isinstance(event, Token):
                break
    prompt = "Never mind. What is the capital of France?"
    expect((await agent.run(prompt, continuation=session.continuation)).output, "Paris")


def yellow_square() -> File:
    side = 64
    header = struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)  # 8-bit RGB
    rows = (b"\0" + b"\xff\xff\0" * side) * side
    png = b"\x89PNG\r\n\x1a\n"
    for chunk in (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"):
        png += struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return File.from_bytes(png)


Check = Callable[[Agent], Awaitable[None]]
CHECKS: list[Check] = [
    streaming,
    tool_loop,
    parallel_calls,
    typed_output,
    typed_output_with_tools,
    image,
    stored_continuation,
    cancelling,
]


# Running them


def verdict_on(error: Exception) -> str:
    match error:
        case Unmet():
            return error.verdict
        case OutputError():
            return "wrong"
        case BudgetExceeded() | trio.TooSlowError() | IncompleteResponse(retryable=False):
            return "stopped"
        case Refusal() | ProviderError(status=int(), retryable=False) | ProviderError(status=429):
            return "refused"
        case AgentError() if not (error.was_sent and isinstance(error, ProviderError)):
            return "not sent"
    return "failed"


async def attempt(
    check: Check, agent: Agent, middleware: list[Middleware]
) -> tuple[Exception | None, Usage]:
    async def trial(_: None) -> None:
        with trio.move_on_after(SECONDS) as scope:
            await check(agent)
        if scope.cancelled_caught:
            raise trio.TooSlowError(f"It had not finished after {SECONDS} seconds.")

    # As one stage, so that all of the check's runs share a budget and a count.
    session = stage(trial).session(None, budget=BUDGET, middleware=middleware)
    try:
        async with session:
            await session.result()
    except Exception as error:
        return error, session.usage
    return None, session.usage


def shown(words: object) -> str:
    """One short line that holds no key, and nothing that a terminal would obey.

    The library blanks a key in a provider's error, but a gateway may quote one in an answer.
    """
    text = str(words)
    keys = [value.strip() for name, value in os.environ.items() if re.search("KEY|TOKEN", name)]
    keys += re.findall(r"://[^\s:/@]*:([^\s/]+)@", " ".join(os.environ.values()))  # in a base URL
    for key in sorted(keys, key=len, reverse=True):
        if len(key) >= 8:  # a dummy such as "test" would blot out ordinary words
            text = text.replace(key, "[hidden]")
    text = " ".join(text.split())
    if len(text) > LONGEST_WORDS:
        text = text[:LONGEST_WORDS] + "..."
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def cost_of(usage: Usage) -> str:
    if usage.cost is None or usage.unpriced_requests == usage.requests:
        return "unknown"
    return f"{'at least ' if usage.unpriced_requests else ''}${usage.cost:.4f}"


async def try_model(model: Model | str) -> bool:
    """Print a row as each check ends, and then the totals. Returns whether they all passed."""
    agent = Agent("model", model=model, settings=SETTINGS)
    try:
        middleware: list[Middleware] = [Prices()]
    except ModuleNotFoundError as missing:
        print(missing)
        middleware = []
    total = Usage()
    verdicts = []
    for check in CHECKS:
        error, usage = await attempt(check, agent, middleware)
        total += usage
        verdict = "passed" if error is None else verdict_on(error)
        verdicts.append(verdict)
        name = check.__name__.replace("_", " ")
        print(f"{name:25}{verdict:10}{shown(error or '')}".rstrip(), flush=True)
        if verdicts in (["refused"], ["not sent"], ["failed"]) and not isinstance(error, Unmet):
            print("The other checks were skipped, since the plainest request got no answer.")
            break
    print(f"\n{verdicts.count('passed')} of {len(CHECKS)} passed.")
    print(f"Requests: {total.requests}. Cost: {cost_of(total)}.")
    print(f"Tokens: {total.input_tokens:,} in, {total.output_tokens:,} out.")
    for verdict, meaning in MEANINGS.items():
        if verdict in verdicts:
            print(f"{verdict}: {meaning}")
    return set(verdicts) == {"passed"}


async def main(name: str) -> int:
    """The exit status: 0 if all passed, 1 if not."""
    prefix, _, source = name.partition(":")
    try:
        if prefix != "local":
            return 0 if await try_model(name) else 1
        from trio_agents import local

        async with local.serve(source or local.DEFAULT) as model:
            return 0 if await try_model(model) else 1
    except (AgentError, ModuleNotFoundError) as error:
        print(shown(error), file=sys.stderr)
        return 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        prog="python -m trio_agents.testing",
        description="Try a model with your own key, in about a dozen small requests.",
    )
    parser.add_argument("model", help="such as anthropic:claude-sonnet-5-6, local or local:SOURCE")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may answer in any script
    sys.exit(trio.run(main, parser.parse_args().model))
