"""Keeping a request's keys out of errors and logs. Servers quote what they were sent."""

from __future__ import annotations

import contextvars
import itertools
import logging
import math
import re
import traceback
from collections.abc import Mapping

import httpx2

from trio_agents._convert import jsontext
from trio_agents._secrets import SHORTEST, blank, secrets_in

_LONGEST_TEXT = 10_000
_BASE64 = re.compile(r"(data:[^,]{0,200},)?[\w+/=-]{80,}", re.ASCII)
_REPLY_ID = rb'"(?:id|responseId)": ?"([!#-~]{1,200})"'
_REQUEST_ID = r"(^|-)request-?id$"

_numbers = itertools.count(1)

SENDING: contextvars.ContextVar[bool] = contextvars.ContextVar("trio_agents.sending", default=False)
"""True while an httpx2 client sends one of our requests."""


def secrets_of(url: httpx2.URL, headers: Mapping[str, str]) -> list[str]:
    return secrets_in(headers, {"url": str(url)})


def hide(error: BaseException, secrets: list[str]) -> None:
    """Blank ``secrets`` in the message of ``error``, and drop its causes if they show a part."""
    if error.args and isinstance(error.args[0], str):
        error.args = (blank(error.args[0], secrets), *error.args[1:])
    shown = "".join(_messages(error.__cause__, 10) + _messages(error.__context__, 10))
    pieces = (
        secret[start : start + SHORTEST]
        for secret in secrets
        for start in range(len(secret) - SHORTEST + 1)
    )
    if "\x1b" in shown or any(piece in shown for piece in pieces):
        error.__cause__ = error.__context__ = None


def _messages(error: BaseException | None, depth: int) -> list[str]:
    if error is None or not depth:
        return []
    below = {error.__cause__, error.__context__, *getattr(error, "exceptions", ())}
    found = [*traceback.format_exception_only(error), repr(error)]
    return found + [message for each in below for message in _messages(each, depth - 1)]


def shown_url(url: httpx2.URL) -> str:
    """The URL for a log: without its password or its query, where keys are put."""
    return f"{url.scheme}://{url.netloc.decode()}{url.raw_path.partition(b'?')[0].decode()}"


def _shorten_our_urls(record: logging.LogRecord) -> bool:
    if SENDING.get() and isinstance(record.args, tuple):
        record.args = tuple(
            shown_url(each) if isinstance(each, httpx2.URL) else each for each in record.args
        )
    return True


# A client logs each request's whole URL, at INFO.
logging.getLogger("httpx2").addFilter(_shorten_our_urls)


class RequestLog:
    """One request and its response as lines of a log, with keys blanked and files abridged.

    Each line starts with the request's number, since those of many requests are mixed. Headers
    are left out: any of them might hold a key.
    """

    def __init__(self, logger: logging.Logger, url: httpx2.URL, headers: Mapping[str, str]) -> None:
        self._logger = logger
        self._url = url
        self._secrets = secrets_of(url, headers)
        self._number = next(_numbers)

    def request(self, method: str, body: bytes | int | None) -> None:
        """``body`` is only a length if it is streamed."""
        self._write(f"{method} {shown_url(self._url)} {self._show(body)}".rstrip())

    def response(self, status: int, headers: Mapping[str, str]) -> None:
        ids = [f", {name} {headers[name]!r}" for name in headers if re.search(_REQUEST_ID, name)]
        self._write(f"HTTP {status}{''.join(ids)}")

    def reply(self, start: bytes | bytearray) -> None:
        """Give the id that the provider put in the ``start`` of its reply, if there is one."""
        found = re.search(_REPLY_ID, start)
        if found:
            self._write(f"reply {found[1].decode()}")

    def failure(self, error: Exception) -> None:
        # Its text is left to whoever catches it, as a server's words in it are not yet made safe.
        self._write(f"failed with {type(error).__name__}")

    def _write(self, text: str) -> None:
        self._logger.debug("#%d %s", self._number, blank(text, self._secrets))

    def _show(self, body: bytes | int | None) -> str:
        if not body:
            return ""
        if isinstance(body, int):
            return f"<{body:,} bytes>"
        try:
            return jsontext.dumps(self._abridge(jsontext.loads(body, max_values=math.inf))).decode()
        except ValueError:
            return self._show(len(body))

    def _abridge(self, value: object) -> object:
        if isinstance(value, dict):
            return {key: self._abridge(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._abridge(item) for item in value]
        if not isinstance(value, str):
            return value
        text = blank(value, self._secrets)  # first, or the cut could leave half of one
        if _BASE64.fullmatch(text):
            return f"{text[:40]}<{len(text) - 40:,} more characters>"
        if len(text) > _LONGEST_TEXT:
            return f"{text[:1000]}<{len(text) - 1200:,} more characters>{text[-200:]}"
        return text
