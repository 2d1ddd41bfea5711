import io
import threading
from decimal import Decimal

import pytest
import trio
from rich.console import Console

from tests.support.helpers import agent, gate, step
from trio_agents import CompositionError, ProviderError, display
from trio_agents._stages.each import Each, Item
from trio_agents._stages.stage import node_of
from trio_agents._values.usage import Usage
from trio_agents.display import _progress


async def shown(block, total=None, *, read=None, **options):
    console = Console(file=io.StringIO(), width=120, **options)
    async with block as results:
        with display.progress(results, total, console=console):
            async for _ in results:
                if sum(results.counts.values()) == read:
                    break
    assert "trio_agents.display" not in [thread.name for thread in threading.enumerate()]
    return console.file.getvalue()


async def test_a_terminal_gets_a_bar_with_the_figures():
    flow = agent("a", "ok", ProviderError("down"))
    text = await shown(flow.each(["x", "y"], 1), force_terminal=True, force_interactive=True)
    assert "━" * 20 in text and "2/2 done, 1 failed, 1 in, 1 out" in text


async def test_a_pause_is_no_failure_and_a_generator_has_no_total():
    assert (await shown(gate().each(iter("x")))).startswith("1 done, 0 failed, 1 paused")


async def test_earlier_items_do_not_spoil_the_time_left(autojump_clock):
    class Resumed(Each):
        async def run_item(self, number):
            await trio.sleep(0.5 if number < 90 else 60)
            self.usage += Usage(cost=Decimal("0.01"))
            return Item(number, is_new=number >= 90)

    block = Resumed(node_of(step("a")), iter(range(100)), 1).open()
    text = await shown(block, 100, read=92)
    assert text.endswith("92/100 done (90 earlier), 0 failed, $0.9200, 0:08:00 left\n")


@pytest.mark.parametrize(
    ("new", "read", "left"),
    [(range(9, 1000, 10), 500, "0:50:00"), ([3, 400, *range(900, 1000)], 904, "1:36:00")],
)
async def test_the_time_left_of_a_pass_for_scattered_failures(new, read, left, autojump_clock):
    class Again(Each):
        async def run_item(self, number):
            await trio.sleep(60 * (number in new))
            return Item(number, is_new=number in new)

    text = await shown(Again(node_of(step("a")), range(1000), 1).open(), read=read)
    assert text.endswith(f" {left} left\n")


async def test_a_pipe_gets_a_line_now_and_then(monkeypatch):
    monkeypatch.setattr(_progress, "_LINE_SECONDS", 0.001)
    console = Console(file=io.StringIO())
    async with step("a", delay=99).each(["x"]) as results:
        with display.progress(results, console=console), trio.fail_after(30):
            while console.file.getvalue().count("\n") < 2:  # noqa: ASYNC110
                await trio.sleep(0.001)
    assert set(console.file.getvalue().splitlines()) == {"0/1 done, 0 failed"}


def test_only_the_results_of_each_can_be_shown():
    with pytest.raises(CompositionError, match=r"flow\.each"), display.progress([1]):
        pass
