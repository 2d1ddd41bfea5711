"""The forms that values take in JSON. `schema` describes them, and `strict` reads them."""

from __future__ import annotations

import base64
import datetime
import decimal
import enum
import pathlib
import uuid
from collections.abc import Callable
from typing import Any, get_args


def _datetime(text: str) -> datetime.datetime:
    if ":" not in text:
        raise ValueError("it has no time")
    return datetime.datetime.fromisoformat(text)


def _decimal(text: str) -> decimal.Decimal:
    if not (number := decimal.Decimal(text)).is_finite():
        raise ValueError("it is not a number")
    return number


# The types that JSON holds as a string: how to read one, and its JSON Schema format.
STRINGS: dict[type, tuple[Callable[[str], object], str | None]] = {
    datetime.datetime: (_datetime, "date-time"),
    datetime.date: (datetime.date.fromisoformat, "date"),
    datetime.time: (datetime.time.fromisoformat, "time"),
    uuid.UUID: (uuid.UUID, "uuid"),
    decimal.Decimal: (_decimal, None),
    pathlib.Path: (pathlib.Path, None),
    bytes: (lambda text: base64.b64decode(text, validate=True), "byte"),
}


class Invalid(ValueError):
    """A value does not have its type. The message gives the path of each fault."""


def choices(kind: Any) -> list[tuple[object, object]]:
    """Each value of an enum or a ``Literal``, with its form in JSON."""
    members = get_args(kind) or list(kind)
    return [(one, one.value if isinstance(one, enum.Enum) else one) for one in members]
