"""A store that applies the journal's changes holds the same as a whole snapshot."""

import attrs
import pytest
import trio

from tests.support.helpers import gate, paused, step
from trio_agents import ContinuationError, first_of
from trio_agents._format.parts import checked
from trio_agents._format.snapshot import Snapshot, contents_of
from trio_agents._run.start import Options, Start
from trio_agents._stages.stage import node_of


def assemble(parts):
    return Snapshot(checked(parts))


def disassemble(snapshot):
    return dict(contents_of(snapshot).parts)


@attrs.define
class Mirror:
    parts: dict = attrs.Factory(dict)
    written: int = 0
    seconds: float = 0

    async def append(self, changes):
        await trio.sleep(self.seconds)
        self.written += len(changes)
        for slot, part in changes.items():
            if part is None:
                self.parts.pop(slot, None)
            else:
                self.parts[slot] = part

    def snapshot(self):
        return assemble(reversed(self.parts.values()))


async def written_for(items):
    mirror = Mirror()
    await Start(node_of(step("a").map()), ["x"] * items, Options(), store=mirror).perform()
    return mirror.written


async def test_the_changes_are_in_proportion_to_the_steps():
    assert await written_for(1000) < 13 * await written_for(100)


async def test_changes_whose_writer_was_cancelled_come_again(autojump_clock):
    class Interrupted(Mirror):
        async def append(self, changes):
            if not self.written and not scope.cancel_called:
                scope.cancel()
            await super().append(changes)

    mirror = Interrupted()
    with trio.CancelScope() as scope:
        await Start(node_of(first_of(gate())), "go", Options(), store=mirror).perform()
    assert (await paused(first_of(gate()).run(mirror.snapshot()))).pending


async def test_parts_that_are_missing_are_noticed():
    parts = disassemble(await paused((step("a") >> gate()).run("go")))
    for slot in "header", "root":
        with pytest.raises(ContinuationError, match="damaged"):
            assemble(part for other, part in parts.items() if other != slot)
