"""HTTP/1.1 as bytes: a request's head out, a response in. No I/O.

The parsing is llhttp's, through httptools. What makes it cheap is that all the chunks of one read
are parsed in C, into a list, with no Python code between them.

llhttp is a parser and not a client, so four rules are kept here:

- It bounds no header, trailer or chunk extension. We bound the bytes between two pieces of body.
- It reports a 1xx as a whole message. We wait for the next.
- It reads on into a second response. We stop, and trust the connection no further.
- It cannot be told of the close. A body with no length ends there; any other was cut.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

import httpx2

MAX_HEAD_BYTES = 100 * 1024
"""The most that may come in a row without being body."""

_REQUEST_LINE = re.compile(rb"[\w!#$%&'*+.^`|~-]+ [!-~]+ HTTP/1\.1")
_NAME = re.compile(rb"[\w!#$%&'*+.^`|~-]+")
_BREAK = re.compile(rb"[\0\r\n]")


def encode_head(method: str, target: bytes, headers: Sequence[tuple[bytes, bytes]]) -> bytes:
    """A request up to its body. Raises `httpx2.LocalProtocolError`, which quotes no value."""
    lines = [b"%b %b HTTP/1.1" % (method.encode(), target)]
    if not _REQUEST_LINE.fullmatch(lines[0]):
        raise httpx2.LocalProtocolError("The method or the path cannot be sent")
    for name, value in headers:
        if _BREAK.search(value) or not _NAME.fullmatch(name):
            raise httpx2.LocalProtocolError(f"The header {name!r:.80} cannot be sent")
        lines.append(name + b": " + value)
    return b"\r\n".join(lines) + b"\r\n\r\n"


class _SecondResponse(Exception):
    """Stops llhttp."""


class ResponseParser:
    """Parses the response to one request. `close` it, since it and llhttp refer to each other."""

    def __init__(self, method: str) -> None:
        import httptools  # not before a program makes its first request

        self._faults = (httptools.HttpParserError, httptools.HttpParserUpgrade)
        self.status = 0
        """Set once the head is whole."""
        self.headers: list[tuple[bytes, bytes]] = []
        self.is_complete = False
        self.keeps_alive = False
        """Whether the response is complete, and another may follow on its connection."""
        self._is_bodiless = method == "HEAD"
        self._failure: str | None = None
        self._overhead = 0
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append
        self._llhttp = httptools.HttpResponseParser(self)
        # These guard a proxy against smuggling. To a client they only rule out sloppy servers.
        self._llhttp.set_dangerous_leniencies(
            lenient_headers=True,
            lenient_chunked_length=True,
            lenient_optional_cr_before_lf=True,
            lenient_spaces_after_chunk_size=True,
        )

    def feed(self, data: bytes | bytearray) -> None:
        """Take what one read gave, which is empty at the close. A fault waits for `take`."""
        if not data:
            self._end()
            return
        try:
            self._llhttp.feed_data(data)
        except self._faults as error:
            self.keeps_alive = False
            if not self.is_complete:
                self._failure = f"The response is not valid HTTP ({error})"
        if self._pieces or self.is_complete:
            self._overhead = 0
            return
        self._overhead += len(data)
        if self._overhead > MAX_HEAD_BYTES:
            self._failure = f"The response has more than {MAX_HEAD_BYTES:,} bytes of headers"

    def take(self) -> bytes:
        """The body that has come since the last call. If there is none, a fault is raised."""
        if self._pieces and not self._is_bodiless:
            body = b"".join(self._pieces)
            self._pieces.clear()
            return body
        self.check()
        return b""

    @property
    def is_ready(self) -> bool:
        """Whether `take` has something to give, if only the end."""
        return self.is_complete or bool(self._pieces)

    @property
    def is_spent(self) -> bool:
        """Whether the whole body has been taken."""
        return self.is_complete and not self._pieces

    def check(self) -> None:
        if self._failure is not None:
            raise httpx2.RemoteProtocolError(self._failure)

    def close(self) -> None:
        self.__dict__.pop("_llhttp", None)

    def _end(self) -> None:
        if not self.status:
            self._failure = "Server disconnected without sending a response"
        elif self._is_framed():
            self._failure = "The server closed the connection in the middle of the body"
        else:
            self.is_complete = True

    def _is_framed(self) -> bool:
        for name, value in self.headers:
            if name.lower() == b"content-length":
                return True
            if name.lower() == b"transfer-encoding" and value.lower().endswith(b"chunked"):
                return True
        return False

    # llhttp calls the rest.

    def on_message_begin(self) -> None:
        if self.is_complete:
            raise _SecondResponse

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # or else it is a trailer
            self.headers.append((name, value.rstrip()))

    def on_headers_complete(self) -> None:
        status = self._llhttp.get_status_code()
        if status < 200:
            self.headers.clear()
            return
        self.status = status
        self.is_complete = self._is_bodiless

    def on_message_complete(self) -> None:
        if self.status and not self._is_bodiless:
            self.is_complete = True
            self.keeps_alive = self._llhttp.should_keep_alive()
