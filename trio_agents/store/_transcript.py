"""All that was said under a key, whatever middleware has done to its history.

A *cut* is one moment at which the history was rewritten, as `Compaction` does. It holds the
messages as they were, and a digest of those that took their place. Cuts lie on a shelf that no run
reads. The transcript is the conversation with its cuts undone, from the newest to the oldest. A
cut whose digest does not match is passed over: it belongs to an attempt that came to nothing.

An *era* is the history as it stood up to a cut, and has that cut's number. A page starts at an era
and an index in it. That place stays the same as the conversation goes on, and to find it takes
none of the other eras.
"""

from __future__ import annotations

import itertools
import json
import operator
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from contextlib import aclosing
from typing import TypeAlias

import attrs

from trio_agents._values.messages import AssistantMessage, Message, Text, ToolMessage, ToolResult
from trio_agents._values.stored import from_stored, to_stored
from trio_agents._values.wording import is_the_users
from trio_agents.store._rows import reading
from trio_agents.store._tables import CUTS, id_of

Messages: TypeAlias = tuple[Message, ...]
Fetch: TypeAlias = Callable[[list[str]], Awaitable[dict[str, bytes]]]

_ERA = 10**9  # a place is its era times this, plus its index
_CUTS_AT_ONCE = 4


@attrs.frozen
class _Cut:
    before: tuple[Message, ...]
    length: int
    digest: str


class Page(list[Message]):
    """Some messages of a transcript, oldest first."""

    start = 0
    """Give it as ``before=`` for the page before this one. It is 0 if there is none."""


def cut_row(number: int) -> str:
    return f"{CUTS}{number:09}"


class Histories:
    """Those of a run's agents, as of its last checkpoint. In a race each agent has its own."""

    def __init__(self) -> None:
        self.known: list[Messages] = [()]
        """The flow's, and then those of its other racers."""
        self._first_taken: dict[int, Message] = {}  # by the hash of each cut's row

    def cuts_to(self, later: list[Messages], given: Messages) -> Iterator[bytes]:
        """Move on to ``later``, and give a row for each rewrite. The run began from ``given``.

        Nobody knows yet whose cuts will count. But a cut that a second racer makes again gets no
        row, or it could be undone twice.
        """
        known, self.known = [*self.known, given], later
        for row, first in filter(None, (find_cut(known, history) for history in later)):
            if self._first_taken.get(hash(row)) is not first:
                self._first_taken[hash(row)] = first
                yield row


def find_cut(known: Sequence[Messages], later: Messages) -> tuple[bytes, Message] | None:
    """The row for what was rewritten on the way to ``later``, and the first message that went.

    ``known`` are the histories that it may have come from, the likeliest first.
    """
    # Middleware keeps the very objects. Equal ones prove nothing, since users repeat themselves.
    if shared_length(known[0], later, operator.is_) == len(known[0]):
        return None
    ids = set(map(id, later))
    earlier = max(known, key=lambda each: len(ids.intersection(map(id, each))))
    same = shared_length(earlier, later, operator.is_)
    if same == len(earlier):
        return None
    places = {id(earlier[at]): at for at in range(same, len(earlier))}
    survivors = [at for at in range(same, len(later)) if id(later[at]) in places]
    if survivors:  # what follows the last of them is new
        before, after = earlier[: places[id(later[survivors[-1]])] + 1], later[: survivors[-1] + 1]
    else:
        fork = shared_length(earlier, later, operator.eq)
        if fork >= min(len(earlier) - 1, len(later)) or isinstance(later[fork], AssistantMessage):
            return None  # it is another attempt at a reply, or a hook's version of the input
        is_new = isinstance(later[-1], AssistantMessage)
        before, after = earlier, later[:-1] if is_new else later
        # A message that was sent meanwhile takes the place of nothing.
        while len(after) > fork + 1 and is_the_users(after[-1]) and after[-1] not in earlier:
            after = after[:-1]
    row = _row(before, after)
    return None if row is None else (row, earlier[same])


def find_cut_between_turns(earlier: Messages, later: Messages) -> bytes | None:
    """Like `find_cut`, for histories that were stored apart, and so share no objects."""
    inputs = [at for at, message in enumerate(later) if is_the_users(message)]
    if not earlier or not inputs or later[: len(earlier)] == earlier:
        return None
    # What is new follows the last of the old. If that went too, it starts with the turn's input.
    ends = [at for at in inputs if at and later[at - 1] == earlier[-1]]
    return _row(earlier, later[: (ends or inputs)[-1]])


async def read_page(
    messages: Messages, cuts: int, fetch: Fetch, before: int | None, limit: int | None
) -> Page:
    """``messages`` are the history now, after so many ``cuts``. ``fetch`` gives rows by name."""
    era, end = (cuts, None) if before is None else divmod(before, _ERA)
    newest_first: list[Message] = []
    async with aclosing(_cuts_from(min(era, cuts - 1), fetch)) as older:
        if era < cuts:
            _, cut = await anext(older)
            messages = cut.before
        era, messages = min(era, cuts), messages[:end]
        while True:
            number, cut = await anext(older)
            if _digest(messages[: cut.length]) != cut.digest:
                continue
            room = len(messages) if limit is None else limit - len(newest_first)
            start = max(cut.length, len(messages) - room)
            newest_first += reversed(messages[start:])
            if number < 0 or len(newest_first) == limit:
                break
            era, messages = number, cut.before
    page = Page(
        ToolMessage(map(_whole, m.results)) if isinstance(m, ToolMessage) else m
        for m in reversed(newest_first)
    )
    page.start = 0 if number < 0 and not start else era * _ERA + start
    return page


async def _cuts_from(newest: int, fetch: Fetch) -> AsyncGenerator[tuple[int, _Cut]]:
    """Back to the oldest, and then one that fits any history, and stands for its beginning."""
    for first in range(newest, -1, -_CUTS_AT_ONCE):
        numbers = range(first, -1, -1)[:_CUTS_AT_ONCE]
        rows = await fetch([cut_row(number) for number in numbers])
        for number in numbers:
            if cut_row(number) in rows:  # or else an edit has just dropped it
                with reading():
                    cut = from_stored(json.loads(rows[cut_row(number)]), _Cut, 1, "transcript")
                yield number, cut
    while True:
        yield -1, _Cut((), 0, _digest(()))


def _row(before: Messages, after: Messages) -> bytes | None:
    if len(after) > len(before) or _digest(after) == _digest(before):
        return None
    return json.dumps(to_stored(_Cut(before, len(after), _digest(after)), 1)).encode()


def shared_length(
    one: Messages, other: Messages, is_same: Callable[[Message, Message], bool]
) -> int:
    """How many messages they start with in common."""
    return sum(itertools.takewhile(bool, map(is_same, one, other)))


def _whole(result: ToolResult) -> ToolResult:
    """A result that `Compaction` has sent without its middle carries all of its text."""
    match result.parts:
        case [Text(native={"whole": str(text)}), *files]:
            return attrs.evolve(result, parts=[text, *files])
    return result


def _digest(messages: Sequence[Message]) -> str:
    """Of the words alone, which stay the same when a conversation moves to another provider."""
    words: list[object] = []
    for message in messages:
        if isinstance(message, ToolMessage):
            words.append([(result.call_id, result.text) for result in message.results])
        elif message.text:
            words.append(message.text)
    return id_of(json.dumps([len(messages), words])).hex()
