"""What a page asks of its threads, beside replies. These run on Trio."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

import trio

from trio_agents._values.usage import NO_USAGE
from trio_agents.store import Stopped, _minutes, _orphans
from trio_agents.store._binding import Binding
from trio_agents.store._chat_run import has_guard
from trio_agents.store._chat_worker import POSTED, submitted
from trio_agents.store._minutes import Exchange, Standing
from trio_agents.store._rows import reading
from trio_agents.store._status import Status, find, status_of
from trio_agents.web._encoder import RUN_STOPPED, Encoder
from trio_agents.web._posts import ChatPost, new_id
from trio_agents.web._steps import Json, Outline, Speller
from trio_agents.web._teller import PageTeller, closing

PAGE = 50
_LOAD_SECONDS = 10
"""How long another tab may take between `Chat.history` and `Chat.watch`."""
_LONGEST_WAIT = 2  # for a guard, which makes about three seconds in all
_CURSOR = re.compile(r"at-([0-9]{1,17})-(.*)", re.DOTALL)
_EPOCH = datetime.fromtimestamp(0, UTC)
_TICK = timedelta(microseconds=1)


async def read_turns(
    thread: Binding, before: str | None, count: int, notes: bool = False, wait: float = 0.05
) -> list[Exchange]:
    """Each has its steps to their end, unless it is under way.

    If it ``notes`` that the page is given half a reply, or a call for it to run, its `Chat.watch`
    gives the whole, even if that has ended by then.

    A message that a guard may yet change is never given. If one is deciding, this reads again after
    ``wait`` seconds, and then twice as long, so that a reply seldom comes without its message.
    """
    to = thread.address
    # Both before and after, as a run may end or begin meanwhile.
    was = await _minutes.standing_of(to)
    turns = await thread.exchanges(before, count)
    now = await _minutes.standing_of(to)
    is_missed = is_busy = was.is_busy or now.is_busy
    for turn in turns:
        if turn.question is None:
            assert thread.teller is not None
            await thread.teller().recall(turn)
        with reading():
            encoder = Encoder(turn.steps)
        is_last, outline = before is None and turn is turns[-1], encoder.outline
        is_stopped = is_last and now.state == "stopped"
        # No holder was there to say that it had died, or was stopped while it waited.
        if not (is_last and is_busy) and (
            outline.ending is None or (is_stopped and outline.waiting)
        ):
            turn.steps += closing(encoder, Stopped(RUN_STOPPED) if is_stopped else None)
        is_missed |= is_last and any(call.is_the_pages for call in outline.waiting)
    if before is None and (reply_id := parts_of(was.run_id)[0]) is not None:
        # It may still be waiting for room, or for a guard.
        id, input = await submitted(thread, str(was.run_id))
        if id is not None and not any(
            turn.id == id and turn.steps[0][1] == reply_id for turn in turns
        ):
            if not has_guard(thread.flow, thread.defaults):
                turns = list(itertools.takewhile(lambda turn: turn.id != id, turns))
                turns.append(Exchange(id, PageTeller.question(input)))
            elif was.is_held and wait < _LONGEST_WAIT:
                await trio.sleep(wait)
                return await read_turns(thread, before, count, notes, wait * 2)
    if notes and before is None and is_missed:
        await _minutes.note_missed(to)
    elif notes and before is None and now.missed:
        await _minutes.forget_missed(to, _LOAD_SECONDS)
    return [turn for turn in turns if turn.question]


def messages_in(turns: Sequence[Exchange], protocol: type[Speller]) -> list[Json]:
    messages = []
    for turn in turns:
        speller = protocol(ChatPost("", (), ""), is_for_history=True)
        with reading():
            messages.append(protocol.question(turn.id, turn.question))
            if turn.steps:
                messages += protocol.fold([*speller.begin(turn.steps), *speller.finish()])
    return messages


async def list_threads(any_thread: Binding, before: str | None, limit: int) -> list[Json]:
    """Those of that thread's user. A cursor keeps its place, whatever becomes of its thread."""
    database, place = any_thread.database, None

    def key_of(id: str) -> str:
        return json.dumps([*json.loads(any_thread.key)[:2], id], ensure_ascii=False)

    if cursor := _CURSOR.fullmatch(before or ""):
        updated = _EPOCH + int(cursor[1]) * _TICK
        place = Status(key_of(cursor[2]), None, None, "idle", updated, NO_USAGE)
    elif before and (place := await status_of(database, key_of(before))) is None:
        return []
    prefix = key_of("").removesuffix('"]')
    return [
        {
            "id": json.loads(status.key)[2],
            "title": status.title,
            "state": status.state,
            "updated": status.updated.isoformat(),
            "cursor": f"at-{(status.updated - _EPOCH) // _TICK}-{json.loads(status.key)[2]}",
        }
        for status in await find(database, any_thread.defaults.owner, None, place, limit, prefix)
    ]


def run_id_for(reply_id: str, stamp: str | None) -> str:
    """It tells a copy of a post, and a stop button, which run is theirs."""
    return POSTED + json.dumps([reply_id, stamp, new_id()])


def parts_of(run_id: str | None) -> Sequence[str | None]:
    """The id of its reply, and the stamp of its post."""
    if run_id is None or not run_id.startswith(POSTED):
        return None, None
    parts: list[str | None] = json.loads(run_id.removeprefix(POSTED))
    return parts[:2]


async def is_newest(thread: Binding, standing: Standing, reply_id: str) -> bool:
    posted, _ = parts_of(standing.run_id)
    if posted is not None or reply_id == standing.run_id:
        return reply_id in (posted, standing.run_id)
    return any(Outline(turn.steps).id == reply_id for turn in await read_turns(thread, None, 1))


async def stop(thread: Binding, reply_id: str | None) -> None:
    standing = await _minutes.standing_of(thread.address)
    if reply_id is None:
        await _orphans.stop(thread, None)
    elif await is_newest(thread, standing, reply_id):
        await _orphans.stop(thread, standing.run_id)
