"""Reading a line from standard input, in a way that Trio can cancel.

Each read runs in a thread that looks for cancellation several times a second. A thread that was
abandoned instead would outlive the chat, and take a line that the program was meant to read.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import select
import sys
from typing import Any

import trio

from trio_agents._extras import needs_extra

_POLL_SECONDS = 0.05


class Terminal:
    """With line editing and history."""

    def __init__(self) -> None:
        with needs_extra("display"):
            from prompt_toolkit import PromptSession  # slow to import, and `show` has no need of it

        self._messages: PromptSession[str] = PromptSession()
        self._answers: PromptSession[str] = PromptSession()  # "y" does not belong in the history

    async def read(self, prompt: str, *, is_answer: bool = False) -> str:
        """Raises `EOFError` for Ctrl-D, and `KeyboardInterrupt` for Ctrl-C."""
        session = self._answers if is_answer else self._messages
        return await trio.to_thread.run_sync(_prompt, session, prompt)


def _prompt(session: Any, prompt: str) -> str:
    async def watch() -> None:  # prompt_toolkit runs an asyncio loop of its own in this thread
        try:
            while True:
                await asyncio.sleep(_POLL_SECONDS)
                trio.from_thread.check_cancelled()
        except (trio.Cancelled, KeyboardInterrupt) as cancelled:
            if not session.app.is_done:
                session.app.exit(exception=cancelled)

    line: str = session.prompt(
        prompt, pre_run=lambda: session.app.create_background_task(watch()), handle_sigint=False
    )
    return line


class Pipe:
    """A pipe or a file."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    async def read(self, prompt: str, *, is_answer: bool = False) -> str:
        """Raises `EOFError` at the end, and `UnicodeDecodeError` for a line that is not text."""
        line = await trio.to_thread.run_sync(self._line)
        if not line:
            raise EOFError
        return line.removeprefix("\ufeff").rstrip("\r\n")

    def _line(self) -> str:
        descriptor = None
        if os.name == "posix":  # Windows cannot wait for a pipe
            with contextlib.suppress(OSError):  # a StringIO, say
                descriptor = sys.stdin.fileno()
        if descriptor is None:
            return sys.stdin.readline()
        end = self._buffer.find(b"\n")
        while end < 0:
            trio.from_thread.check_cancelled()
            if select.select([descriptor], [], [], _POLL_SECONDS)[0]:
                searched = len(self._buffer)
                self._buffer += os.read(descriptor, 65536)
                if len(self._buffer) == searched:
                    end = searched
                    break
                end = self._buffer.find(b"\n", searched)
        line = self._buffer[: end + 1]
        del self._buffer[: end + 1]
        return line.decode(sys.stdin.encoding)
