"""A log of what a run was cleared to do, in which a change can be found.

Each line is a JSON object whose last field is a hash: of the hash before it, and of the line's own
bytes up to that field. So a line that is edited, removed, inserted or moved breaks the chain there.

A writer locks the file, reads the last hash from it, and appends. It remembers nothing, which is
why runs and processes can share a file. If a crash has left part of a line, the writer hashes that
fragment in with its own line. `verify` can then tell it from junk that was put there afterwards.
"""

from __future__ import annotations

import contextlib
import datetime
import functools
import hashlib
import hmac
import json
import mmap
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO

import trio

from trio_agents import CompositionError, Context, Middleware, RequestStarted, ToolStarted
from trio_agents._convert.jsonable import jsonable
from trio_agents._locks import lock, unlock
from trio_agents._values.requests import Delta, Emit, EventDelta, Reply, Request, Respond

LONGEST_LOCK_WAIT = 30
"""In seconds."""

_FIRST_HASH = "0" * 64
_ENDING = re.compile(rb', "hash": "([0-9a-f]{64})"}')
_ENDING_LENGTH = len(', "hash": ""}') + 64
# One thread at a time for each file. Trio's shared limiter could be used up by the very sync tools
# whose nested runs are waiting to write.
_TURNS: trio.lowlevel.RunVar[dict[str, trio.CapacityLimiter]] = trio.lowlevel.RunVar("audit")


class Audit(Middleware):
    """Appends a hash-chained JSON line to a file for each request, tool call and decision.

    A line is on the disk before its effect starts. If it cannot be written, the effect does not
    start, and the whole run ends with the `OSError`. Runs, threads and processes can share a file.

    Each write locks the file, and fails if it cannot get the lock in 30 seconds.

    :param key: Makes each hash an HMAC, so that nobody without the key can write a valid chain.
    """

    def __init__(self, path: str | os.PathLike[str], key: str | bytes | None = None) -> None:
        self._path = os.path.abspath(path)
        self._key = _checked(key)

    @staticmethod
    def verify(path: str | os.PathLike[str], key: str | bytes | None = None) -> str:
        """Check a whole file, and return its last hash. This blocks while it reads.

        Line ends, blank lines and a byte-order mark make no difference.

        :raises ValueError: With the number of the first bad line. One that a crash tore is
            reported too, together with whether the rest is sound.
        """
        checked = _checked(key)
        with open(path, "rb") as file:
            with _locked(file, lambda: None):  # so that no line is half written at this size
                size = os.fstat(file.fileno()).st_size
            return _verify(_lines(file, size), checked)

    async def before_effect(self, ctx: Context, event: RequestStarted | ToolStarted) -> None:
        if isinstance(event, RequestStarted):
            await self._write(ctx, [{"type": "request", "model": event.model}])
            return
        call = {"call_id": event.call_id, "tool": event.name, "arguments": event.arguments}
        decision = event.decision
        entries = []
        if decision is not None:
            verdict = {name: getattr(decision, name) for name in ("approved", "reason", "edited")}
            entries.append({"type": "decision", **call, **verdict})
        if decision is None or decision.approved:
            entries.append({"type": "call", **call})
        await self._write(ctx, entries)

    async def respond(self, ctx: Context, request: Request, emit: Emit, proceed: Respond) -> Reply:
        """A coding CLI runs its own tools, and only tells us of them."""

        async def watch(piece: Delta) -> None:
            # One with a decision has been written, as that was made.
            if isinstance(piece, EventDelta) and piece.kind is ToolStarted and not piece.named:
                call = dict(zip(("call_id", "tool", "arguments"), piece.fields, strict=False))
                try:
                    await self._write(ctx, [{"type": "reported_call", **call}])
                except OSError as error:
                    await ctx.abort(error)
            await emit(piece)

        return await proceed(request, watch)

    async def _write(self, ctx: Context, entries: Sequence[dict[str, Any]]) -> None:
        where = {"agent": ctx.stage.name, "path": ctx.path, "invocation": ctx.idempotency_key}
        data = [
            jsonable({"type": each["type"], **where, **each}, otherwise=repr) for each in entries
        ]
        turns = _TURNS.get({})
        _TURNS.set(turns)
        turn = turns.setdefault(self._path, trio.CapacityLimiter(1))
        try:
            await trio.to_thread.run_sync(self._append, data, limiter=turn)
        except OSError as error:
            error.add_note(f"The audit log {self._path} cannot be written, so the run has stopped.")
            raise

    def _append(self, entries: Sequence[dict[str, Any]]) -> None:
        private = functools.partial(os.open, mode=0o600)
        with (
            open(self._path, "a+b", opener=private) as file,
            _locked(file, trio.from_thread.check_cancelled),
        ):
            last, fragments, is_ended = _tail(file)
            lines = [] if is_ended else [b""]
            now = datetime.datetime.now(datetime.UTC).isoformat()
            for entry in entries:
                # In ASCII, so that no text of a model's can end a line or pass for another.
                body = json.dumps({"time": now, **entry}).encode().removesuffix(b"}")
                last = _hash(self._key, last, [*fragments, body])
                lines.append(b'%s, "hash": "%s"}' % (body, last.encode()))
                fragments = []
            file.write(b"\n".join(lines) + b"\n")
            file.flush()
            os.fsync(file.fileno())


def _checked(key: str | bytes | None) -> bytes | None:
    if key is not None and not (key and isinstance(key, str | bytes)):
        raise CompositionError("An audit log's key= is a string or bytes, and not empty; or None.")
    return key.encode() if isinstance(key, str) else key


def _hash(key: bytes | None, before: str, lines: Sequence[bytes]) -> str:
    content = b"\n".join([before.encode(), *lines])
    if key is None:
        return hashlib.sha256(content).hexdigest()
    return hmac.new(key, content, "sha256").hexdigest()


def _hash_in(line: bytes) -> str | None:
    """The hash that a whole line ends with, or ``None`` for a fragment."""
    ending = _ENDING.fullmatch(line[-_ENDING_LENGTH:])
    try:
        json.loads(line)  # a fragment may happen to end with an argument called "hash"
    except (ValueError, RecursionError):
        return None
    return ending[1].decode() if ending else None


def _bare(line: bytes) -> bytes:
    """Without what an editor or Git may add to a copy: a byte-order mark, a carriage return."""
    return line.removeprefix(b"\xef\xbb\xbf").rstrip(b"\r\n")


def _tail(file: BinaryIO) -> tuple[str, list[bytes], bool]:
    """The last hash, the fragments after it, and whether the file ends with a line break."""
    end = os.fstat(file.fileno()).st_size
    if not end:
        return _FIRST_HASH, [], True
    fragments: list[bytes] = []
    last = None
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        while end > 0 and last is None:
            start = content.rfind(b"\n", 0, end) + 1
            line = _bare(content[start:end])
            last = _hash_in(line)
            if line and last is None:
                fragments.append(line)
            end = start - 1
        return last or _FIRST_HASH, fragments[::-1], content[-1:] == b"\n"


def _lines(file: BinaryIO, size: int) -> Iterator[bytes]:
    file.seek(0)
    while line := file.readline(size):
        size -= len(line)
        yield _bare(line)


def _verify(lines: Iterator[bytes], key: bytes | None) -> str:
    last = _FIRST_HASH
    fragments: dict[int, bytes] = {}
    torn: list[int] = []
    for number, line in enumerate(lines, start=1):
        claimed = _hash_in(line)
        if claimed is None:
            fragments |= {number: line} if line else {}
            continue
        expected = _hash(key, last, [*fragments.values(), line[:-_ENDING_LENGTH]])
        if not hmac.compare_digest(claimed, expected):
            raise ValueError(
                f"{_torn(torn)}The chain breaks at line {min(fragments, default=number)}: it was "
                "edited, inserted or moved, a line before it was removed, or the key is not the "
                "one that it was written with."
            )
        last = claimed
        torn += fragments
        fragments = {}
    if torn or fragments:
        raise ValueError(
            f"{_torn([*torn, *fragments])}All the others are sound, and the last hash is {last}."
        )
    return last


def _torn(numbers: list[int]) -> str:
    return "".join(f"Part of line {n} is missing, as if torn by a crash. " for n in numbers[:20])


@contextlib.contextmanager
def _locked(file: BinaryIO, check_cancelled: Callable[[], None]) -> Iterator[None]:
    for pause in lock(file.fileno(), LONGEST_LOCK_WAIT):
        check_cancelled()
        time.sleep(pause)
    try:
        yield
    finally:
        unlock(file.fileno())
