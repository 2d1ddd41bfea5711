"""Finding the recorded exchange for a request, or else saying where the nearest one differs.

A request has *parts*: its head, and each message. Each distinct part of the recording gets a
number, so a request is a tuple of numbers, and finding it is one look in a dict.

Keys differ between the machine that records and the one that replays, which may have none. So a
part that is not in the file as it stands still matches one that has ``[hidden]`` where it has a
key, and a default that is a secret on either machine is not compared.
"""

from __future__ import annotations

import functools
import itertools
import json
import os
import re
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

from trio_agents._convert.jsonable import copy_json
from trio_agents._convert.schema import holds_secret, subschemas
from trio_agents._secrets import HIDDEN, SHORTEST, is_secret
from trio_agents.testing._exchanges import Exchange, canonical
from trio_agents.testing._hiding import hidden, secrets_of

_MOST_DIFFERENCES = 5
_QUOTED = 120


class Unused:
    """The exchanges of a recording, each of which can be taken once."""

    def __init__(self, recorded: list[Exchange]) -> None:
        self._recorded = recorded
        self._left = set(range(len(recorded)))
        self._numbers: dict[str, int] = {}
        self._masked: list[tuple[Any, int]] = []
        self._model: object = None  # of the latest request
        self._number = functools.cache(self._find)
        self._queues: dict[object, deque[int]] = defaultdict(deque)
        add = functools.cache(self._add)
        for at, exchange in enumerate(recorded):
            for place in _places(exchange, tuple(map(add, exchange.parts))):
                self._queues[place].append(at)
        self._masked.sort(key=lambda each: -len(str(each[0])))  # the one that says most is nearest

    def take(self, asked: Exchange, model: object) -> Exchange | None:
        self._model = model
        for place in _places(asked, tuple(map(self._number, asked.parts))):
            queue = self._queues.get(place)
            while queue:
                if (at := queue.popleft()) in self._left:
                    self._left.remove(at)
                    return self._recorded[at]
        return None

    def had(self, asked: Exchange) -> bool:
        return _places(asked, tuple(map(self._number, asked.parts)))[-1] in self._queues

    def nearest(self, asked: Exchange) -> str:
        """Where the nearest request differs from ``asked``, with both values."""
        unused = [self._recorded[at] for at in sorted(self._left)] or self._recorded
        candidates = [each for each in unused if each.agent == asked.agent] or unused
        secrets = secrets_of(self._model)

        @functools.cache
        def differences(place: str, was: str | None, is_now: str | None) -> list[str]:
            if was and is_now and self._number(was) == self._number(is_now):
                return []
            old, new = (
                dict(_leaves(hidden(json.loads(part), secrets), place)) if part else {}
                for part in (was, is_now)
            )
            return _differences(old, new)

        def compared(recorded: Exchange) -> list[str]:
            places = ["", *(f"messages[{at}]" for at in range(most))]
            parts = itertools.zip_longest(places, recorded.parts, asked.parts)
            return [line for each in parts for line in differences(*each)]

        most = max(len(each.messages) for each in [asked, *candidates])
        lines = min(map(compared, candidates), key=len, default=["nothing: the file is empty"])
        more = len(lines) - _MOST_DIFFERENCES
        return "\n".join(lines[:_MOST_DIFFERENCES] + ([f"and {more} more"] if more > 0 else []))

    def _add(self, part: str) -> int:
        data = json.loads(part)
        number = self._numbers.setdefault(canonical(_comparable(data)), len(self._numbers))
        if HIDDEN in part:
            self._masked += [(data, number), (_comparable(data), number)]
        return number

    def _find(self, part: str) -> int | None:
        data = json.loads(part)
        comparable = _comparable(data)
        if (number := self._numbers.get(canonical(comparable))) is not None:
            return number
        key = _key_pattern(self._model)
        for masked, number in self._masked:
            if _fits(masked, data, key) or _fits(masked, comparable, key):
                return number
        return None


def changes(recorded: Any, now: Any, model: object) -> list[str]:
    """Where what a CLI would get back differs from what it got, with both values."""
    if _fits(recorded, now, _key_pattern(model)):
        return []
    old, new = (dict(_leaves(hidden(each, secrets_of(model)), "")) for each in (recorded, now))
    return _differences(old, new)


def _key_pattern(model: object) -> str:
    """A key is one word, unless we know better. A file may hide any variable's value."""
    known = map(re.escape, [*secrets_of(model), *filter(None, os.environ.values())])
    return "(?:" + "|".join(known) + r'|[^\s"]+?)'


def _places(exchange: Exchange, parts: object) -> list[object]:
    """Equal requests may have had different replies, so each prefers the one of its own place."""
    return [
        (parts, path, agent) for path in (exchange.path, None) for agent in (exchange.agent, None)
    ]


def _comparable(part: Any) -> Any:
    """``part`` without the defaults that depend on a machine's secrets, if it is a head."""
    part = copy_json(part)
    for schema in [*(tool.get("parameters") for tool in part.get("tools", ())), part.get("output")]:
        for node in subschemas(schema):
            for name, described in node.get("properties", {}).items():
                if isinstance(described, dict) and "default" in described:
                    default = described["default"]
                    is_for_key = is_secret(name, "x" * SHORTEST)
                    if is_for_key or HIDDEN in str(default) or holds_secret(name, default):
                        del described["default"]
    return part


def _fits(masked: Any, data: Any, key: str) -> bool:
    """Whether they are equal, with a match of the pattern ``key`` for each ``[hidden]``."""
    if isinstance(masked, dict) and isinstance(data, dict):
        return masked.keys() == data.keys() and all(_fits(masked[k], data[k], key) for k in data)
    if isinstance(masked, list) and isinstance(data, list):
        return len(masked) == len(data) and all(map(_fits, masked, data, itertools.repeat(key)))
    if isinstance(masked, str) and isinstance(data, str) and HIDDEN in masked:
        first, *rest = masked.split(HIDDEN)
        # Atomic groups, or a text with many keys could take exponential time to refuse.
        steps = [f"(?>{key}{re.escape(text)})" for text in rest[:-1]]
        pattern = "".join([re.escape(first), *steps, key, re.escape(rest[-1])])
        return re.fullmatch(pattern, data) is not None
    return canonical(masked) == canonical(data)


def _differences(old: dict[str, str], new: dict[str, str]) -> list[str]:
    lines = []
    for place in new | old:
        was, is_now = old.get(place, "nothing"), new.get(place, "nothing")
        if was != is_now:
            shared = os.path.commonprefix([was, is_now])  # noqa: RUF071 (these are no paths)
            start = max(len(shared) - _QUOTED // 2, 0)
            lines.append(
                f"{place.lstrip('.')}\n"
                f"  recorded: {_excerpt(was, start)}\n"
                f"  now:      {_excerpt(is_now, start)}"
            )
    return lines


def _leaves(data: object, place: str) -> Iterator[tuple[str, str]]:
    if isinstance(data, dict) and data:
        for key, value in data.items():
            yield from _leaves(value, f"{place}.{key}")
    elif isinstance(data, list) and data:
        for at, value in enumerate(data):
            yield from _leaves(value, f"{place}[{at}]")
    else:
        yield place, repr(data) if isinstance(data, str) else canonical(data)


def _excerpt(text: str, start: int) -> str:
    end = start + _QUOTED
    return ("…" if start else "") + text[start:end] + ("…" if text[end:] else "")
