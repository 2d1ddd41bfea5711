"""Many items, each as a stored run under a key of its own.

A key remembers a digest of its item, which is committed with the run's first checkpoint. Whether
the item is finished is decided while the key is held, so two processes never both run it.
"""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterable, Callable, Iterable
from typing import Any, TypeVar, Unpack

from trio_agents._format.values import digest
from trio_agents._run.invocation import Runnable
from trio_agents._run.result import Result
from trio_agents._run.start import Options
from trio_agents._stages.each import Each, EachOptions, Item
from trio_agents._values.callbacks import call, check_callable
from trio_agents._values.errors import ContinuationError
from trio_agents.store._contents import ITEM, RESULT, Digest, KeyContents
from trio_agents.store._database import DatabaseFault
from trio_agents.store._intake import Order, check_is_outermost
from trio_agents.store._lease import Busy
from trio_agents.store._stored_run import StoredRun

In = TypeVar("In")
Out = TypeVar("Out")

_POLL_SECONDS = 0.5


class StoredEach(Each[In, Out]):
    def __init__(
        self,
        flow: Runnable,
        items: Iterable[In] | AsyncIterable[In],
        limit: int | None,
        key: Callable[[In], object],
        bind: Callable[[Any], Any],
        **options: Unpack[EachOptions],
    ) -> None:
        """``bind`` gives the `Binding` for a key."""
        super().__init__(flow, items, limit, **options)
        check_callable("each(key=)", key, takes=["item"])
        check_is_outermost("store.each() was called", "Use flow.each() there.")
        self._key = key
        self._bind = bind

    def ends_all(self, error: Exception) -> bool:
        return isinstance(error, DatabaseFault) or super().ends_all(error)

    async def run_item(self, input: Any) -> Item[In, Out]:
        binding = self._bind(await call(self._key, input))
        # `LeaseLost` is the item's error. To try again would bring back a key that was erased,
        # and two processes that stall could take an item from each other for ever.
        while True:
            with contextlib.suppress(Busy):
                return await self._try(binding, input)
            await self.stand_aside(_POLL_SECONDS)  # another process has it

    async def _try(self, binding: Any, input: Any) -> Item[In, Out]:
        # A look is far cheaper than taking the key, and most of a second pass needs no more.
        earlier = await binding.read(lambda contents: _finished(contents, binding.key, input))
        if earlier is None:
            order = Order(input, self.options)
            stored = _ItemRun(binding.database, self.flow, binding.key, order)
            start = await stored.begin(None)
            if stored.earlier is None:
                return await self.perform(input, start, stored.perform)
            await stored.give_up()
            earlier = stored.earlier
        self.usage += earlier.usage
        return Item(input, earlier.output, usage=earlier.usage, is_new=False)


class _ItemRun(StoredRun):
    """Where any other run would take its input for a new turn, this gives the result."""

    def _take_input(self) -> tuple[object, Options]:
        self.earlier = _finished(self._contents, self._key, self.input)
        if self.earlier is not None:
            return None, self.options
        taken = super()._take_input()
        self._contents.rows.put(ITEM, _digest_of(self.input))
        return taken


def _finished(contents: KeyContents, key: str, input: object) -> Result[Any] | None:
    """The item's result, if it has one. Raises `ContinuationError` if the key is another's."""
    if contents.rows.get(ITEM) not in (None, _digest_of(input)):
        raise ContinuationError(
            f"The key {key!r:.80} holds the work on another input. Give each input a key of its "
            "own, or start this one afresh with `await store.bind(flow, key).delete()`."
        )
    try:
        return contents.result() if contents.rows.names(RESULT) else None
    except ContinuationError as error:
        raise ContinuationError(
            f"The result under the key {key!r:.80} no longer fits the flow's output type. Use new "
            "keys, or start this item afresh with `await store.bind(flow, key).delete()`."
        ) from error


def _digest_of(input: object) -> Digest:
    try:
        if input is None:  # which to a key means "go on with what you have"
            raise TypeError("it is None")
        return Digest(digest(input))
    except TypeError as error:
        raise ContinuationError(
            f"This item cannot be stored: {error}. Use JSON data, a path, or a class with "
            "annotated fields that the flow declares."
        ) from None
