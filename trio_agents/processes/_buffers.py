"""Our ends of a command's pipes, and bounded memory for what comes out of them."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import attrs
import trio

from trio_agents._values.errors import CommandError


@attrs.define
class Capture:
    """Keeps the first ``head`` bytes and the last ``tail``."""

    head: int
    tail: int
    first: bytearray = attrs.Factory(bytearray)
    last: bytearray = attrs.Factory(bytearray)
    omitted: int = 0

    @classmethod
    def of_both_ends(cls, limit: int) -> Self:
        return cls(limit // 2, limit - limit // 2)

    def feed(self, chunk: bytes) -> None:
        room = self.head - len(self.first)
        self.first += chunk[:room]
        self.last += chunk[room:]
        if (excess := len(self.last) - self.tail) > 0:
            del self.last[:excess]
            self.omitted += excess

    def __bytes__(self) -> bytes:
        gap = b"\n[%d bytes omitted]\n" % self.omitted if self.omitted and self.head else b""
        return b"".join((self.first, gap, self.last))


@attrs.define
class LineSplitter:
    """Cuts bytes into lines, without their endings, in time linear in their length."""

    _partial: bytearray = attrs.Factory(bytearray)

    @property
    def pending(self) -> int:
        """The length so far of the unfinished line."""
        return len(self._partial)

    def feed(self, chunk: bytes) -> list[bytes]:
        *lines, rest = chunk.split(b"\n")
        if lines:
            lines[0] = b"".join((self._partial, lines[0]))
            self._partial.clear()
        self._partial += rest
        return [line.removesuffix(b"\r") for line in lines]

    def flush(self) -> list[bytes]:
        """Take the unfinished line, if there is one."""
        return self.feed(b"\n") if self._partial else []


PIPE_CAPACITY = 1 << 20  # the most that Linux lets an ordinary process ask for


class Input(trio.abc.SendStream):
    """A command's stdin. Once the command has ended it is broken, whoever still holds it."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream  # Trio's pipe streams share a close() that no interface declares
        self._given_up = False

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        with self._broken_once_given_up():
            await self._stream.send_all(data)

    async def wait_send_all_might_not_block(self) -> None:
        with self._broken_once_given_up():
            await self._stream.wait_send_all_might_not_block()

    async def aclose(self) -> None:
        await self._stream.aclose()

    def give_up(self) -> None:
        self._given_up = True
        self._stream.close()

    @contextmanager
    def _broken_once_given_up(self) -> Iterator[None]:
        try:
            yield
        except trio.ClosedResourceError:
            if self._given_up:
                raise trio.BrokenResourceError("The command has ended.") from None
            raise


class OutputChunks:
    """A command's stdout or stderr, as chunks."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._lock = trio.Lock()
        self._rest = b""

    async def receive(self) -> bytes:
        """The next chunk, which is empty at the end."""
        async with self._lock:
            try:
                return bytes(await self._stream.receive_some())
            except trio.ClosedResourceError:
                rest, self._rest = self._rest, b""
                return rest

    async def pour(self, sink: Callable[[bytes], object]) -> None:
        """Give ``sink`` each chunk. Only the end of the output stops this, or `give_up`."""
        with trio.CancelScope(shield=True):
            while chunk := await self.receive():
                sink(chunk)

    def give_up(self) -> None:
        """Keep what has been written, and wait for no more: a straggler may hold the pipe open.

        On Windows nothing gets out of a job, so the end of the pipe comes by itself.
        """
        if os.name == "posix":
            with suppress(BlockingIOError):
                while len(self._rest) < PIPE_CAPACITY and (
                    chunk := os.read(self._stream.fileno(), 65536)
                ):
                    self._rest += chunk
            self.close()

    def close(self) -> None:
        self._stream.close()


class Lines(trio.abc.ReceiveChannel[bytes]):
    """The lines of an `OutputChunks`. A cancelled `receive` loses nothing."""

    def __init__(self, output: OutputChunks, max_line: int, command: str) -> None:
        self._output = output
        self._max_line = max_line
        self._command = command
        self._splitter = LineSplitter()
        self._lines: deque[bytes] = deque()
        self._closed = False

    async def receive(self) -> bytes:
        await trio.lowlevel.checkpoint()
        while not self._lines and not self._closed:
            self._check(self._splitter.pending - 1)  # its last byte may be half of a CRLF
            chunk = await self._output.receive()
            self._lines.extend(self._splitter.feed(chunk) if chunk else self._splitter.flush())
            if not (chunk or self._lines or self._closed):
                raise trio.EndOfChannel
        if self._closed:
            raise trio.ClosedResourceError("Read a command's lines inside its `async with` block.")
        self._check(len(self._lines[0]))
        return self._lines.popleft()

    async def aclose(self) -> None:
        self.close()
        await trio.lowlevel.checkpoint()

    def close(self) -> None:
        self._closed = True

    def _check(self, length: int) -> None:
        if length > self._max_line:
            raise CommandError(
                f"{self._command} printed a line of more than {self._max_line:,} bytes. "
                "If that is to be expected, raise max_line."
            )
