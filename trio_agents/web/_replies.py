"""A chat's responses: to a post, inside `Chat.serve` or outside, and to a page that resumes."""

from __future__ import annotations

import contextlib
import json
from collections import Counter
from collections.abc import AsyncIterable, Iterator, Sequence
from typing import Any

import anyio
import attrs

from trio_agents import ContinuationError, ProviderError, Session
from trio_agents._asgi import AsgiClient, Message, Receive, Send
from trio_agents._format import events
from trio_agents.store import Busy, Stopped, _minutes, _orphans
from trio_agents.store._binding import Binding
from trio_agents.store._chat_worker import CARRYING_OUT_SECONDS, POSTED, ChatWorker, follow
from trio_agents.store._nearby import WATCHED_SECONDS
from trio_agents.store._turns import Outdated, Replaced, Stamp
from trio_agents.web._encoder import RUN_FAILED, RUN_STOPPED, Encoder
from trio_agents.web._history import PAGE, is_newest, messages_in, parts_of, read_turns, run_id_for
from trio_agents.web._loops import entered, on_trio, shielded
from trio_agents.web._posts import ChatPost, NewMessage, Refused, digest, new_id
from trio_agents.web._response import (
    NO_STORE,
    AsgiResponse,
    Last,
    Rejection,
    data_line,
    session_block,
)
from trio_agents.web._steps import Chunks, Outline, Speller, Step, to_keep
from trio_agents.web._teller import OUTDATED, closing

BUSY_SECONDS = 1.0
"""How long a post waits for a thread's run. Its page may have left, and the news be on its way."""
STOPPING_SECONDS = 30.0
"""How long it waits for a run that is known to be stopping."""
MAX_STREAMS = 1000
"""How many responses a thread may have at once, in one process."""
_MAX_QUEUED = 16
"""How many of a thread's decisions may wait their turn."""
_POLL_SECONDS = 0.05
_SLOW_POLL_SECONDS = 0.25
_FAREWELL_SECONDS = 1.0
_SILENT_SECONDS = 5.0
_BUSY = "This conversation is busy. Wait for its reply, or stop it."
_PLAINER: dict[type, str] = {Outdated: OUTDATED, Busy: _BUSY}
"""For the errors whose own words are meant for a programmer."""
_GOES_ON = "The connection was closed, but the reply goes on. Resume it, or reload the page."
_FORM = (
    "Post the body as application/json. Another site's page can send any other kind in the "
    "user's name."
)
_STREAMS: Counter[object] = Counter()
"""The responses that are under way, by their thread's database and key."""


@contextlib.contextmanager
def _counted(thread: Binding) -> Iterator[None]:
    place = thread.database, thread.key
    if _STREAMS[place] >= MAX_STREAMS:
        raise Refused(429, f"This conversation has {MAX_STREAMS:,} streams open. Close some.")
    _STREAMS[place] += 1
    try:
        yield
    finally:
        _STREAMS[place] -= 1
        if not _STREAMS[place]:
            del _STREAMS[place]


class _Diverged(Exception):
    """The page has had steps from a holder that lost its key before it could commit them."""


@attrs.define(eq=False, repr=False, slots=False)
class _Reply(AsgiResponse):
    """A stream of one reply's steps."""

    _thread: Binding
    _protocol: type[Speller]
    _post: ChatPost
    _is_cut_message = _GOES_ON
    _is_behind = False

    async def _send(self) -> None:
        raise NotImplementedError

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        self._client = client = AsgiClient(scope, receive, send)
        self._speller = self._protocol(self._post)
        self._steps: list[Step] = []
        self._is_following = self._has_ended = False
        try:
            with _counted(self._thread):
                await client.while_connected(self._send)
            if self._has_ended:
                await self._finish(self._speller.finish())
            elif not client.is_gone:
                self._is_following = False
                await client.respond(204, b"", NO_STORE)
        except (Refused, Replaced, Outdated, Busy, _Diverged) as error:
            reason = _PLAINER.get(type(error), str(error))
            if client.has_started:  # it has waited, or has diverged
                await self._fail(reason)
            else:
                self._is_following = False
                await Rejection(getattr(error, "status", 409), reason)(scope, receive, send)
        except BaseException as error:
            # The front ends take a stream that just stops for a whole reply, so say that it is not.
            if client.has_started and not isinstance(error, GeneratorExit):
                message = RUN_FAILED if isinstance(error, Exception) else self._is_cut_message
                with contextlib.suppress(Exception):  # `error` is the one to raise
                    await shielded(_FAREWELL_SECONDS, self._fail(message))
            raise
        finally:
            if self._is_following and (client.is_gone or not self._has_ended):
                left = on_trio(_minutes.note_missed, self._thread.address)
                with contextlib.suppress(Exception):
                    await shielded(_FAREWELL_SECONDS, left)

    async def _start(self) -> None:
        if not self._client.has_started:
            await self._client.start_stream(self._speller.headers)

    async def _relay(self, reader: AsyncIterable[events.Event]) -> Last | None:
        async for event in reader:
            if isinstance(event, Last):
                return event
            if isinstance(event, events.Progress) and not event.path:
                await self._take(event.value)
        return None

    async def _take(self, steps: Sequence[Step]) -> None:
        chunks: list[Any] = []
        for step in steps:
            if step[0] != "so_far":
                self._steps.append(step)
                chunks += self._speller.spell([step])
            elif not self._steps:  # each holder says so, and we have had the first's
                self._steps += step[1]
                await self._start()
                chunks += await self._begin()
            elif json.dumps(to_keep(step[1])) != json.dumps(to_keep(self._steps)):
                raise _Diverged(_GOES_ON)
        await self._client.write(b"".join(map(data_line, chunks)))

    async def _begin(self) -> list[Any]:
        return list(self._speller.begin(self._steps, self._is_behind))

    async def _end(self, last: Last | None) -> None:
        """The steps have the ending, unless the run was refused, or had no holder to write it."""
        error = last.error if isinstance(last, events.Failed) else None
        if isinstance(error, Refused | Replaced | Outdated) and not self._steps:
            raise error
        if not self._steps:
            await self._take([("so_far", [("reply", self._post.reply_id, new_id())])])
        ending = self._speller.outline.ending
        if ending is None or (error is not None and ending[0] != "ended"):
            await self._take(closing(Encoder(self._steps), error))
        self._has_ended = True

    async def _follow(self, run_id: str) -> None:
        self._is_following = True
        async with entered(follow(self._thread, run_id)) as watch:
            # A refusal needs its status. But a long wait for room needs the stream's keep-alives.
            first = None
            with anyio.move_on_after(_SILENT_SECONDS):
                first = await anext(watch)
            if first is None:
                await self._start()
            elif isinstance(first, events.Progress):
                await self._take(first.value)
            await self._end(first if isinstance(first, Last) else await self._relay(watch))

    async def _fail(self, message: str) -> None:
        # A write may have been cancelled, so we cannot know what the page has open.
        await self._finish(self._speller.failed(message))

    async def _finish(self, chunks: Chunks) -> None:
        await self._client.finish(b"".join(map(data_line, chunks)) + self._speller.trailer)


@attrs.define(eq=False, repr=False, slots=False)
class Resumption(_Reply):
    """The whole of the reply that is under way, or of one whose end a page has missed."""

    _reply_id: str | None

    async def _send(self) -> None:
        to = self._thread.address
        standing = await on_trio(_minutes.standing_of, to)
        if self._reply_id and not await on_trio(is_newest, self._thread, standing, self._reply_id):
            return None
        if standing.missed:
            await on_trio(_minutes.note_replay, to)
        if standing.run_id is not None:
            with contextlib.suppress(Refused, Replaced, Outdated):
                return await self._follow(standing.run_id)
        elif not (standing.is_busy or standing.missed):
            return None
        self._is_following = True
        while standing.is_busy:  # a run that was not submitted has no log to follow
            await self._start()
            await anyio.sleep(_SLOW_POLL_SECONDS)
            standing = await on_trio(_minutes.standing_of, to)
        for turn in await on_trio(read_turns, self._thread, None, 1):
            await self._take([("so_far", turn.steps)] if turn.steps else [])
        return await self._end(None) if self._client.has_started else None

    async def _begin(self) -> list[Any]:
        start, *rest = self._speller.begin(self._steps)
        if not self._speller.needs_history:
            return [start, *rest]
        turns = await on_trio(read_turns, self._thread, None, PAGE // 2)
        earlier = messages_in(turns, self._protocol)
        reply = messages_in(turns[-1:], self._protocol)[1:]
        if turns and Outline(turns[-1].steps).seed != self._speller.outline.seed:
            reply = []  # this one has yet to be stored
        return [start, *self._speller.reset(earlier, reply), *rest]


class _Post(_Reply):
    async def _send(self) -> None:
        client, post = self._client, self._post
        is_json = client.header("content-type").lower().startswith("application/json")
        is_own = client.header("sec-fetch-site") == "same-origin"
        if client.header("origin") and not is_json and not is_own:
            raise Refused(415, _FORM)  # a browser would send it for another site, without asking us
        facts = {
            "reply": post.reply_id,
            "calls": post.calls,
            "verdicts": [attrs.astuple(each, recurse=False) for each in post.verdicts],
        }
        if isinstance(action := post.action, NewMessage):
            content = action.digest()
            id = post.origin and digest(post.origin, action.id, content)
            stamp = Stamp(id, content, post.regenerates, post.recurs)
            await self._answer(action.input, turn=action.id or new_id(), stamp=stamp, post=facts)
        else:
            # A call is decided once, so the same decision is a copy in whatever post it comes.
            said = [
                (v.id, v.approved, v.output) if v.result_id else (v.id, v.approved) for v in action
            ]
            stamp = Stamp(digest(*sorted(said, key=lambda each: each[:2])))
            await self._answer(None, turn=None, stamp=stamp, post=facts)

    async def _answer(self, input: object, **order: Any) -> None:
        raise NotImplementedError


@attrs.define(eq=False, repr=False, slots=False)
class ServedPost(_Post):
    """It submits a run, and only watches that."""

    _worker: ChatWorker

    async def _answer(self, input: object, **order: Any) -> None:
        run_id = await self._wait_until_free(order["stamp"])
        self._is_behind = run_id is not None
        if run_id is None:
            run_id = run_id_for(self._post.reply_id, order["stamp"].post)
            self._is_following = True
            await on_trio(self._worker.submit, self._thread, input, run_id, order)
        await self._follow(run_id)

    async def _wait_until_free(self, stamp: Stamp) -> str | None:
        """Stop a reply that nobody watches. If it is the reply to this very post, give its id."""
        to, start = self._thread.address, anyio.current_time()
        async with contextlib.AsyncExitStack() as afterwards:
            has_knocked = False
            while True:
                standing = await on_trio(_minutes.standing_of, to)
                if standing.state is None and self._post.verdicts:
                    raise Refused(409, "No call is waiting for a decision in this conversation.")
                run_id = standing.run_id
                is_posted = run_id is not None and run_id.startswith(POSTED)
                if standing.missed and not standing.is_busy and not self._post.verdicts:
                    await on_trio(_minutes.forget_missed, to, 0)  # another reply is to be the last
                may_queue = run_id and self._post.verdicts and standing.queued < _MAX_QUEUED
                if stamp.post is not None and stamp.post == parts_of(run_id)[1]:
                    return run_id
                if not standing.is_busy or may_queue:
                    return None
                # Watchers share one mark, so a page that leaves cannot take it back. It runs out.
                patience = BUSY_SECONDS + WATCHED_SECONDS
                if standing.state == "stopped":
                    patience = STOPPING_SECONDS
                if anyio.current_time() - start >= patience:
                    raise Refused(409, _BUSY)
                is_wanted = standing.is_watched or standing.was_woken
                if is_posted and not (standing.is_held or is_wanted):
                    # These mean that it is stopped but still has jobs, which our run will see to.
                    with contextlib.suppress(ProviderError, ContinuationError):
                        await on_trio(_orphans.stop, self._thread, run_id)
                elif is_posted and not has_knocked:
                    has_knocked = True
                    afterwards.push_async_callback(
                        lambda: shielded(_FAREWELL_SECONDS * 5, on_trio(_minutes.knock, to, False))
                    )
                    await on_trio(_minutes.knock, to, True)
                await anyio.sleep(_POLL_SECONDS)


@attrs.define(eq=False, repr=False, slots=False)
class OwningPost(_Post):
    """The run ends with the response."""

    _stopping: set[str]
    """The keys of the runs that this process is ending."""
    _is_cut_message = RUN_STOPPED

    async def _answer(self, input: object, **order: Any) -> None:
        client, start = self._client, anyio.current_time()
        while True:
            # Before the attempt, or a run that ends just after it would leave no sign of itself.
            patience = STOPPING_SECONDS if self._thread.key in self._stopping else BUSY_SECONDS
            is_last_attempt = anyio.current_time() - start >= patience
            try:
                return await self._run(self._thread.stored_run(input, {}, **order))
            except Busy:
                client.set_grace(0)
                if self._steps:
                    raise
            if is_last_attempt and not client.has_started:
                if not await on_trio(self._thread.has_had, input, order["turn"], order["stamp"]):
                    raise Refused(409, _BUSY)
                # A copy waits for the first, however long. Once started, it is kept alive.
                await self._start()
            await anyio.sleep(_SLOW_POLL_SECONDS if client.has_started else _POLL_SECONDS)

    async def _take(self, steps: Sequence[Step]) -> None:
        await super()._take(steps)
        if steps[0][0] != "so_far" and not self._speller.outline.is_carrying_out:
            self._client.set_grace(0)

    async def _run(self, stored: Any) -> None:
        key, session = self._thread.key, Session[Any](stored)
        if any(verdict.approved for verdict in self._post.verdicts):
            # Or a lost connection could use the approval up, with its call not made.
            self._client.set_grace(CARRYING_OUT_SECONDS)
        stored.has_left = lambda: self._client.is_gone
        with contextlib.ExitStack() as afterwards:
            async with session_block(session, key, unlogged=(Stopped,)) as reader:
                try:
                    await self._relay(reader)
                finally:
                    self._stopping.add(key)
                    afterwards.callback(self._stopping.discard, key)
        if stored.teller.fault is not None:
            raise stored.teller.fault
        await self._end(session.ending)
