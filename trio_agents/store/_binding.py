"""A flow and a key, as the store's own code and the edges that build on it use them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, Unpack

import attrs

from trio_agents._run.invocation import Runnable
from trio_agents._run.start import Options, RunOptions, check_owner
from trio_agents.store import _minutes
from trio_agents.store._chat_run import ChatRun, Teller
from trio_agents.store._contents import KeyContents
from trio_agents.store._database import Database
from trio_agents.store._intake import Order
from trio_agents.store._lease import Lease
from trio_agents.store._mail import Address
from trio_agents.store._minutes import Exchange
from trio_agents.store._stored_run import StoredRun
from trio_agents.store._tables import ARCHIVE, MINUTES, id_of
from trio_agents.store._turns import Stamp, Turns, marks_for, number_in

T = TypeVar("T")


@attrs.frozen(eq=False, repr=False)
class Binding:
    """What is inside a `Bound`."""

    database: Database
    flow: Runnable
    key: str
    defaults: Options
    """Whoever runs it, it has this owner and middleware, and by default this budget."""
    queue: str = ""
    """Its submitted runs go only to the workers of this queue. An edge has one of its own."""
    teller: Callable[[], Teller] | None = None
    """If it is a chat's thread, this makes one for each run."""

    @property
    def label(self) -> str:
        """What its queue knows it by. A chat's name outlasts a change to its flow."""
        return self.flow.label if self.teller is None else self.queue

    @property
    def id(self) -> bytes:
        return id_of(self.key)

    @property
    def address(self) -> Address:
        return Address(self.database, self.key, self.defaults.owner)

    def stored_run(self, input: object, given: RunOptions, **order: Any) -> StoredRun:
        """``order`` is the other fields of an `Order`."""
        options = Options(**given)
        defaults = self.defaults
        check_owner(defaults.owner, options.owner)
        others = [layer for layer in options.middleware if layer not in defaults.middleware]
        options = attrs.evolve(
            options,
            middleware=[*defaults.middleware, *others],
            budget=options.budget or defaults.budget,
            owner=defaults.owner if options.owner is None else options.owner,
        )
        terms = self.database, self.flow, self.key, Order(input, options, **order)
        if self.teller is None:
            return StoredRun(*terms)
        run = ChatRun(*terms)
        run.for_chat(self.teller())
        return run

    def with_defaults(self, **options: Unpack[RunOptions]) -> Binding:
        return attrs.evolve(self, defaults=Options(**options))

    async def read(self, interpret: Callable[[KeyContents], T], marks: Sequence[str] = ()) -> T:
        """What ``interpret`` makes of the key. It does not need to hold it."""
        found = await Lease(self.database, self.key).read(marks)
        check_owner(found.owner, self.defaults.owner)
        contents = KeyContents(found.rows, self.flow, found.state, found.run)
        contents.earlier = () if self.teller is None else self.teller().earlier
        return await self.database.off_the_loop(lambda: interpret(contents), contents.size)

    async def has_had(self, input: object, turn: str | None, stamp: Stamp) -> bool:
        """Whether this is a copy of an earlier post."""
        return await self.read(
            lambda contents: Turns(contents).repeated(turn, input, stamp) is not None,
            marks_for(turn, stamp),
        )

    async def exchanges(self, before: str | None, count: int) -> list[Exchange]:
        """Up to ``count`` turns, oldest first: the last, or those before the one with that id."""
        if before is None:
            end = await _minutes.count_turns(self.address)
        else:
            found = await self.address.rows_on(MINUTES, [_minutes.index_name(before)])
            end = next(map(int, found.values()), number_in(before) or 0)
        if end is None:
            end = await self.read(lambda contents: Turns(contents).last + 1)
        numbers = range(max(end - count, 0), end)
        turns = await _minutes.read_turns(self.address, numbers.start, end - 1) if numbers else {}

        def add_the_old(contents: KeyContents) -> None:
            old = Turns(contents)
            for number in set(numbers).intersection(old.numbers) - turns.keys():
                turns[number] = _minutes.old_turn(contents, old, number)

        if len(turns) < len(numbers):
            await self.read(add_the_old, [ARCHIVE])
        return [turns[number] for number in sorted(turns)]
