"""A TCP stream for an HTTP client, to go under `trio.SSLStream` or by itself.

It differs from `trio.SocketStream` in two ways.

- It notes a failed write, and does not raise it. A server may answer and hang up before it has the
  whole request. That answer is still there to read, but an ``SSLStream`` that has seen a write
  fail refuses to.
- It waits before it reads. Between tokens a socket is nearly always empty, and trying it first
  costs a system call and an exception.
"""

from __future__ import annotations

import socket

import trio

_READ_BYTES = 64 * 1024
_USER_TIMEOUT: int | None = getattr(socket, "TCP_USER_TIMEOUT", None)


class Tcp(trio.abc.Stream):
    def __init__(self, stream: trio.SocketStream) -> None:
        self.write_error: OSError | None = None
        self._socket = socket.socket(fileno=stream.socket.detach())
        self._socket.setblocking(False)

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        rest = memoryview(data)
        while rest and self.write_error is None:
            try:
                rest = rest[self._socket.send(rest) :]
            except BlockingIOError:
                await self.wait_send_all_might_not_block()
            except OSError as error:
                self.write_error = OSError(*error.args)  # a copy, with no traceback to this frame
        await trio.lowlevel.cancel_shielded_checkpoint()

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.wait_writable(self._socket)

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        while True:
            await trio.lowlevel.wait_readable(self._socket)
            try:
                return self._socket.recv(max_bytes or _READ_BYTES)
            except BlockingIOError:
                continue
            except OSError as error:
                raise trio.BrokenResourceError from error

    def is_readable(self) -> bool:
        try:
            self._socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True

    def expect_acknowledgement(self, seconds: float) -> None:
        """Where the system can, fail once sent data has gone unacknowledged for ``seconds``."""
        if _USER_TIMEOUT is not None:
            milliseconds = int(seconds * 1000) if seconds < 2**21 else 0
            self._socket.setsockopt(socket.IPPROTO_TCP, _USER_TIMEOUT, milliseconds)

    def close(self) -> None:
        if self._socket.fileno() != -1:
            trio.lowlevel.notify_closing(self._socket)
            self._socket.close()

    async def aclose(self) -> None:
        self.close()
        await trio.lowlevel.checkpoint()
