"""The rows under one key, and how values become rows. Nothing here does I/O.

A run rewrites an agent's part of the journal at every step, and that part holds the whole
conversation. So two things are taken out of a row, and kept in rows of their own, which are named
by the digest of their bytes and are therefore written once:

- A *link* is one message and the name of the link before it. A conversation is the name of its
  last link, so one that has grown by a message costs one row.
- A *piece* is any string, list or dict that is large, such as a file's data.

A row is a JSON object. ``data`` has null wherever something was taken out, and ``pieces`` and
``chains`` list those places, as ``[name, *path]``. So no text of a user's is ever taken for a name.

Only the holder of a key writes under it, so it can tell from memory which links and pieces nothing
refers to any more. It does not delete them at once, because the next item of a ``map`` may well
bring the same file. It sweeps when a run ends, and whenever the rows have doubled in size.

A row that no run needs can be moved to the *archive*, which is not read with the rest. The links
and pieces that it refers to are *pinned*: a sweep moves them there too, where it would have deleted
them. Whoever needs an archived row reads them all, and they are then like any others.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import cattrs

from trio_agents._convert import jsontext
from trio_agents._convert.strict import structure
from trio_agents._values import stored
from trio_agents._values.errors import ContinuationError
from trio_agents._values.messages import Message, ToolResult
from trio_agents._values.stored import make_stored_converter
from trio_agents.store._tables import ARCHIVE, to_bytes, to_text

Writes: TypeAlias = dict[str, bytes | None]
"""Rows by name, with ``None`` for one to delete."""
_Hole: TypeAlias = tuple[str, str, tuple[str | int, ...]]  # "pieces" or "chains", name, path

LARGE = 1024
SWEEP_AFTER = 32_000_000
SHARED = "#"  # starts the name of each link and piece
_PINS = "pins"
_ROW_OVERHEAD = 1000  # about what the objects behind a row take in memory

_dumps = json.JSONEncoder(
    ensure_ascii=False, check_circular=False, allow_nan=False, separators=(",", ":")
).encode


class Damaged(ContinuationError):
    """A row is missing, or is not what was written."""


@attrs.frozen
class _Items:
    """Stands for a tuple, in data on its way from the converter."""

    items: tuple[object, ...]
    kind: Any


@attrs.frozen
class _Chain:
    """Stands for a tuple, in data on its way to the converter, which knows the items' type."""

    rows: Rows
    last: str


@attrs.frozen
class _Link:
    name: str
    before: str | None
    item: object


class Rows:
    def __init__(self, rows: Mapping[str, bytes], kinds: Mapping[str, type]) -> None:
        """``kinds`` has the classes that may be stored, by the tags that they are stored under."""
        self._classes = kinds
        self._tags = {cls: tag for tag, cls in kinds.items()}
        self._loaded = {name.removeprefix(ARCHIVE): rows[name] for name in sorted(rows)[::-1]}
        self._thawed = {name: data for name, data in rows.items() if name.startswith(ARCHIVE)}
        self.writes: Writes = dict.fromkeys(self._thawed)
        self.writes |= {name: data for name, data in self._loaded.items() if name not in rows}
        self._absent = self._loaded.keys() - rows.keys()
        with reading():
            self._pins: set[str] = set(json.loads(self._loaded.pop(_PINS, b"[]")))
        if self._thawed:
            self._pin(set())
        # For each row that stands, the rows that it refers to; `None` until it has been parsed.
        self._named: dict[str, tuple[str, ...] | None] = {}
        self._shared: dict[str, tuple[str, ...] | None] = {}
        self._sizes: dict[str, int] = {}
        # By the link before and the item's identity. The link holds the item, and so keeps its id.
        self._links: dict[tuple[str | None, int], _Link] = {}
        self._read_links: dict[str, _Link] = {}
        self._read_pieces: dict[str, Any] = {}
        for name, data in self._loaded.items():
            if name.startswith(SHARED):
                self._shared[name] = None
                self._sizes[name] = len(data) + _ROW_OVERHEAD
            else:
                self._named[name] = None
        self._room = max(SWEEP_AFTER, sum(self._sizes.values()))

    def names(self, prefix: str) -> list[str]:
        return [name for name in self._named if name.startswith(prefix)]

    def raw(self, prefix: str) -> dict[str, bytes]:
        """Rows that were loaded, and are in a format of their own."""
        return {name: self._loaded[name] for name in self.names(prefix)}

    def get(self, name: str) -> Any:
        """The value that was loaded under ``name``, or ``None``. Raises `Damaged`."""
        if name not in self._loaded:
            return None
        with reading():
            row = self._parse(name)
            return structure(CONVERTER, self._fill(row), self._classes[row["kind"]])

    def put(self, name: str, value: object) -> None:
        """Raises `ContinuationError` if ``value`` cannot be stored."""
        try:
            row = self._hollow(CONVERTER.unstructure(value))
            row["kind"] = self._tags[type(value)]
            self.writes[name] = to_bytes(_dumps(row))
        except (TypeError, ValueError, RecursionError) as error:
            raise stored.unstorable(error) from None
        self._named[name] = _references(row)
        self._loaded.pop(name, None)

    def drop(self, name: str) -> None:
        if name in self._named:
            del self._named[name]
            self._loaded.pop(name, None)
            self.writes[name] = None

    def archive(self, name: str) -> None:
        """Move a row to the archive, unless it has been written since it was loaded."""
        if name in self._loaded:
            with reading():
                self._pin(self._pins.union(self._refers_to(name, self._named)))
            self.writes[ARCHIVE + name] = self._loaded[name]
            self.drop(name)

    def take_writes(self, *, sweep: bool = False) -> Writes:
        """What has changed since the last call. If that is not committed, discard these rows."""
        if sweep or self._room < 0 or self._thawed:
            with reading():
                self._sweep()
        writes, self.writes = self.writes, {}
        for name, data in self._thawed.items():  # most go back to where they are
            if writes[name] == data:
                del writes[name]
        for name in self._absent:
            if writes[name] is None:
                del writes[name]
        self._thawed, self._absent = {}, set()
        return writes

    def _pin(self, pins: set[str]) -> None:
        if pins != self._pins:
            self._pins = pins
            self.writes[_PINS] = json.dumps(sorted(pins)).encode() if pins else None

    def _hollow(self, data: object) -> dict[str, Any]:
        """A row for ``data``, with its tuples and all that is large taken out."""
        rest, _, holes = self._take_out(data, 0)
        return _row(rest, holes)

    def _take_out(self, data: Any, depth: int) -> tuple[object, int, list[_Hole]]:
        """What is left of a list or a dict, about how long that is, and its holes."""
        if depth > stored.MAX_DEPTH:
            raise jsontext.TooDeep(stored.MAX_DEPTH)
        rest = data.copy()
        length = 8 * len(data)
        holes: list[_Hole] = []
        places: Any = data.items() if type(data) is dict else enumerate(data)
        for place, item in places:
            cls = type(item)
            if cls is _Items:
                rest[place] = None
                holes.append(("chains", self._chain(item), (place,)))
                continue
            inner: Sequence[_Hole] = ()
            if cls is dict or cls is list:
                rest[place], item_length, inner = self._take_out(item, depth + 1)
            elif cls is str:
                item_length = len(item)
            else:
                continue
            if item_length >= LARGE:
                holes.append(("pieces", self._share(_row(rest[place], inner)), (place,)))
                rest[place] = None
                continue
            length += item_length
            for sort, name, path in inner:
                holes.append((sort, name, (place, *path)))
        return rest, length, holes

    def _chain(self, items: _Items) -> str:
        """The name of the last link. Only the items that are new here are converted."""
        last = None
        for item in items.items:
            link = self._links.get((last, id(item)))
            if link is None:
                row = self._hollow(CONVERTER.unstructure(item, items.kind))
                if last is not None:
                    row["after"] = last
                link = self._links[last, id(item)] = _Link(self._share(row), last, item)
                self._room -= _ROW_OVERHEAD
            last = link.name
        assert last is not None
        return last

    def _share(self, row: dict[str, Any]) -> str:
        data = to_bytes(_dumps(row))
        name = _name_of(data)
        if name not in self._shared:
            self.writes[name] = data
            self._shared[name] = _references(row)
            self._sizes[name] = len(data) + _ROW_OVERHEAD
        # Even for a copy of what we have, since a link may now hold that copy in memory.
        self._room -= len(data)
        return name

    def _sweep(self) -> None:
        roots = [name for root in self._named for name in self._refers_to(root, self._named)]
        needed = self._reached_from(roots)
        pinned = self._reached_from([name for name in self._pins if name in self._shared])
        for name in self._shared.keys() - needed:
            del self._shared[name], self._sizes[name]
            data = self._loaded.pop(name, None)
            self.writes[name] = None
            if data is not None and name in pinned:
                self.writes[ARCHIVE + name] = data
        pinned &= needed
        self._pin(pinned.difference(*[self._refers_to(name, self._shared) for name in pinned]))
        # One link of each name is enough. The others are made again if their items come back.
        links = {link.name: link for link in self._links.values() if link.name in needed}
        self._links = {(link.before, id(link.item)): link for link in links.values()}
        self._read_links, self._read_pieces = {}, {}
        self._room = max(SWEEP_AFTER, sum(self._sizes.values()))

    def _reached_from(self, pending: list[str]) -> set[str]:
        reached: set[str] = set()
        while pending:
            name = pending.pop()
            if name not in reached:
                reached.add(name)
                pending += self._refers_to(name, self._shared)
        return reached

    def _refers_to(self, name: str, table: dict[str, tuple[str, ...] | None]) -> tuple[str, ...]:
        if table[name] is None:
            self._parse(name)
        return table[name] or ()

    def _parse(self, name: str) -> Any:
        data = self._loaded[name]
        is_shared = name.startswith(SHARED)
        if is_shared and _name_of(data) != name:  # which also rules out a circle of links
            raise ValueError(f"the row {name} has been changed")
        row = json.loads(to_text(data))
        table = self._shared if is_shared else self._named
        table[name] = _references(row)
        return row

    def _fill(self, row: Any) -> Any:
        """The inverse of `_hollow`."""
        for name, *path in row.get("pieces", ()):
            if name not in self._read_pieces:
                self._read_pieces[name] = self._fill(self._parse(name))
            _place(row, path, self._read_pieces[name])
        for name, *path in row.get("chains", ()):
            _place(row, path, _Chain(self, name))
        return row["data"]

    def _items(self, last: str, kind: Any) -> tuple[object, ...]:
        """The inverse of `_chain`."""
        items = []
        name: str | None = last
        while name is not None:
            link = self._read_links.get(name)
            if link is None:
                row = self._parse(name)
                link = _Link(name, row.get("after"), CONVERTER.structure(self._fill(row), kind))
                self._read_links[name] = self._links[link.before, id(link.item)] = link
            items.append(link.item)
            name = link.before
        return tuple(reversed(items))


def fetch_whole(
    fetch: Callable[[Collection[str]], dict[str, bytes]], names: Collection[str]
) -> dict[str, bytes]:
    """Those rows, with the links and pieces that it takes to read them.

    `Rows` that hold only these must not sweep, since they cannot know what others refer to.
    """
    rows: dict[str, bytes] = {}
    while names:
        found = fetch(names)
        rows |= found
        with reading():
            parsed = [json.loads(to_text(data)) for data in found.values()]
            names = {name for row in parsed for name in _references(row)} - rows.keys()
    return rows


def _row(data: object, holes: Sequence[_Hole]) -> dict[str, Any]:
    row: dict[str, Any] = {"data": data}
    for sort, name, path in holes:
        row.setdefault(sort, []).append([name, *path])
    return row


def _references(row: dict[str, Any]) -> tuple[str, ...]:
    names = [hole[0] for sort in ("pieces", "chains") for hole in row.get(sort, ())]
    if "after" in row:
        names.append(row["after"])
    return tuple(names)


def _place(row: Any, path: list[str | int], value: object) -> None:
    *steps, last = "data", *path
    for step in steps:
        row = row[step]
    row[last] = value


def _name_of(data: bytes) -> str:
    return SHARED + hashlib.sha256(data).hexdigest()[:32]


@contextlib.contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise Damaged(
            f"What is stored under this key is damaged ({type(error).__name__}: {error!s:.300}). "
            "Restore the database from a copy, or delete the key."
        ) from None


def _make_converter() -> cattrs.Converter:
    """The converter of snapshots, but one that leaves the tuples which grow to `Rows`."""
    converter = make_stored_converter()

    def register(kind: Any) -> None:
        def is_chained(other: object) -> bool:
            return bool(other == tuple[kind, ...])

        def unstructure(items: tuple[object, ...]) -> object:
            return _Items(items, kind) if items else []

        def restructure(data: object, _: object) -> object:
            if isinstance(data, _Chain):
                return data.rows._items(data.last, kind)
            if data != []:
                raise ValueError("expected a chain")
            return ()

        converter.register_unstructure_hook_func(is_chained, unstructure)
        converter.register_structure_hook_func(is_chained, restructure)

    register(Message)
    register(ToolResult)
    return converter


CONVERTER = _make_converter()
"""Events share it, since none has such a tuple."""
