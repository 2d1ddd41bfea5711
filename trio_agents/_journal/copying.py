"""Keeping a value as it is now, for a replay that may never come.

Stages may change what they are given, so the journal keeps a copy. What is copied is whatever
Python itself treats as a value that can change: containers, records, and objects with no hash, such
as an array or a data frame.

An object that is compared by identity, or by a key, is not copied, since a copy of something that
others also hold would not do in its place. It is *watched* instead: we note the parts that `pickle`
would write of it, and the parts of those, and refuse a replay once any has changed.

Only a *resource* may change freely, since it stands for something outside, which no replay takes
back. That is an object which can be closed, and which holds something *live*: something that Python
cannot copy, such as a socket or a file. Neither sign is enough alone. Plain data may have a
``close``, and a job may hold both its rows and a connection.

Watching costs as much as the object is large, and many items may share one, such as an index. So
where nothing can replay a value in this process, only what a snapshot could hold is watched.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import enum
import functools
import gc
import itertools
import logging
import math
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import attrs
import trio

from trio_agents._convert.annotations import field_names, is_pydantic, is_record
from trio_agents._values.continuation import Continuation
from trio_agents._values.errors import ContinuationError
from trio_agents._values.files import File

_UNCHANGING = frozenset([str, int, float, bool, bytes, type(None), Continuation, File])
_PLAIN = frozenset([dict, list, tuple, set, frozenset])
_LOCKS = type(threading.Lock()), type(threading.RLock()), trio.Lock
_MACHINERY = {*sys.stdlib_module_names, "anyio", "trio", "trio_agents"} - {"_io", "email", "xml"}
"""The packages whose objects, their containers aside, hold no data: locks, queues, loggers."""
_ELSEWHERE = type, ModuleType, FunctionType, weakref.ref, logging.Logger
"""What an object refers to without holding it. The whole program can be reached through these."""

_once_for_each_class: Callable[..., Callable[[type], bool]] = functools.lru_cache(maxsize=1024)


class TooLarge(Exception):
    """The value has more items than `small_copy` was to copy."""


@attrs.frozen(eq=False, repr=False)
class _Watched:
    value: Any
    states: list[tuple[object, dict[Any, Any], object, object]] | None
    """What `_watch` gave. ``None`` if it was too deep to copy."""


def keep(value: Any, *, may_replay: bool = True) -> Any:
    """Something from which `as_it_was` gives ``value``, whatever is done to that meanwhile.

    Unless it ``may_replay``, it is kept only to be stored.
    """
    if type(value) in _UNCHANGING:
        return value
    copier = _Copier()
    try:
        copied = copier.copy(value)
    except RecursionError:
        return _Watched(value, None)
    shared = [o for o in copier.shared if may_replay or is_record(type(o)) or is_pydantic(type(o))]
    return _Watched(copied, list(_watch(shared))) if shared else copied


def as_it_was(kept: Any) -> Any:
    """What was given to `keep`. It is the journal's own: see `fresh`.

    Raises `ContinuationError` if it has changed.
    """
    if type(kept) is not _Watched:
        return kept
    if kept.states is None:
        raise ContinuationError("A value is nested too deeply to be replayed. Make it flatter.")
    for value, parts, owner, attribute in kept.states:
        changed = _changes(parts, value)
        # A client that connects when it is first used was no resource yet.
        if changed and not (_is_resource(value, set()) or _is_resource(owner, set())):
            name = str(attribute or changed[-1]).lstrip("_")
            raise ContinuationError(
                f"A {type(owner).__qualname__} was changed in place after a stage gave or "
                f"got it, so a replay would see its new {name!r}. Make it a dataclass that is "
                "compared by value, which is copied, or have the stage return a new one. If it "
                "wraps a connection, give it a close(). If it is meant to be shared, let the "
                "stages reach it by a closure or a ContextVar, and not as their input."
            )
    return kept.value


def fresh(kept: Any) -> Any:
    """A copy of what was given to `keep`, for a replay to do with as it likes."""
    value = as_it_was(kept)
    return value if type(value) in _UNCHANGING else _Copier().copy(value)


def small_copy(value: Any, most: int) -> Any:
    """A copy that watches nothing. Raises `TooLarge` if it would take over ``most`` items."""
    try:
        return value if type(value) in _UNCHANGING else _Copier(most).copy(value)
    except RecursionError:
        raise TooLarge from None


class _Copier:
    def __init__(self, most: float = math.inf) -> None:
        self.shared: list[object] = []
        """The objects that were not copied, and could change."""
        self._room = most
        self._copies: dict[int, Any] = {}  # by the original's id, so that circles stay circles

    def copy(self, value: Any) -> Any:
        cls = type(value)
        if cls in _UNCHANGING:
            return value
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, tuple):
            self._count(len(value))
            items = [self.copy(item) for item in value]
            is_same = all(new is old for new, old in zip(items, value, strict=True))
            return value if is_same else tuple.__new__(cls, items)
        clone = self._copies[id(value)] = self._shallow(value)
        if clone is value or hasattr(cls, "__array__"):
            return clone
        if isinstance(value, dict | set) and not _UNCHANGING.issuperset(map(type, value)):
            self.shared += [key for key in value if _is_watched(type(key))]
        if isinstance(value, dict | list | collections.deque):
            self._count(len(value))
            if cls is dict and _UNCHANGING.issuperset(map(type, clone.values())):
                return clone
            places: Any = dict.items(value) if isinstance(value, dict) else enumerate(value)
            for place, item in places:
                if type(item) not in _UNCHANGING:
                    clone[place] = self.copy(item)
        elif not isinstance(value, set | bytearray):
            for name in itertools.chain(getattr(value, "__dict__", ()), _slotted_fields(cls)):
                object.__setattr__(clone, name, self.copy(getattr(value, name)))
        return clone

    def _shallow(self, value: Any) -> Any:
        cls: Any = type(value)
        if cls is dict or cls is list:
            return value.copy()
        is_odd = isinstance(value, Exception | enum.Enum) or callable(value)
        is_value = cls.__eq__ is not object.__eq__ and not (is_odd or hasattr(cls, "__del__"))
        if is_value and hasattr(cls, "__array__") and cls.__hash__ is None:
            self._count(math.inf if self._room < math.inf else 0)  # it is never small
            return copy.deepcopy(value)
        if is_value and (cls.__hash__ is None or is_record(cls) or hasattr(cls, "model_fields")):
            with contextlib.suppress(TypeError):  # as for a view of a dict
                return copy.copy(value)
        if _is_watched(cls):
            self.shared.append(value)
        return value

    def _count(self, items: float) -> None:
        self._room -= items
        if self._room < 0:
            raise TooLarge


def _slotted_fields(cls: type) -> list[str]:
    return field_names(cls) if is_record(cls) and hasattr(cls, "__slots__") else []


@_once_for_each_class
def _is_watched(cls: Any) -> bool:
    if issubclass(cls, type | enum.Enum | Exception):
        return False
    is_container = cls.__hash__ is None or cls in _PLAIN
    return is_container or cls.__module__.partition(".")[0] not in _MACHINERY


@_once_for_each_class
def _can_close(cls: Any) -> bool:
    return not {"close", "aclose", "__enter__", "__aenter__", "dispose"}.isdisjoint(dir(cls))


def _watch(shared: list[object]) -> Iterator[tuple[object, dict[Any, Any], object, object]]:
    """Each of these and all that is inside them, short of the resources, with its parts.

    With each come its *owner*, and the owner's attribute that leads to it. That is the nearest
    object around it that can be closed, or else the one in ``shared``.
    """
    seen: set[int] = set()
    inert: set[int] = set()
    found: list[tuple[object, object, object]] = [(each, each, None) for each in shared]
    for value, owner, attribute in found:
        if id(value) not in seen and not _is_resource(value, inert):
            parts = _parts(value)
            yield value, parts, owner, attribute
            if _can_close(type(value)):
                owner, attribute = value, None
            for name, part in parts.items():  # a dict's key may be an object too
                for each in name, part:
                    if _is_watched(type(each)):
                        found.append((each, owner, attribute or name))
        seen.add(id(value))


def _parts(value: Any) -> dict[Any, Any]:
    """What it is directly made of, by name or by place. A class may leave its caches out."""
    if type(value) in _PLAIN:
        return dict(value if type(value) is dict else enumerate(value))
    try:
        _, arguments, state, items, pairs, *_ = value.__reduce_ex__(4) + (None,) * 3
        parts = {"contents": [*arguments, *(items or ()), *(pairs or ())]}
    except Exception:
        return dict(getattr(value, "__dict__", {}))
    for place, piece in enumerate(state if type(state) is tuple else [state]):
        if piece is not None:  # the attributes come as a dict, and then the slots as another
            parts |= piece if type(piece) is dict else {f"state {place}": piece}
    return parts


def _changes(was: dict[Any, Any], value: object) -> list[object]:
    """The names of the parts of ``value`` that are not as they were."""
    now = _parts(value)
    for name in now.keys() - was.keys():
        member = None if type(value) in _PLAIN else getattr(type(value), str(name), None)
        if hasattr(member, "__get__") and not isinstance(member, MemberDescriptorType):
            del now[name]  # a lazy attribute, which has since been read
    return [*(was.keys() ^ now.keys())] or [name for name in was if _differ(was[name], now[name])]


def _differ(was: Any, now: Any) -> bool:
    if was is now or type(was) is not type(now):  # what is inside it is watched by itself
        return was is not now
    try:
        return bool(_changes(_parts(was), now) if _is_watched(type(was)) else was != now)
    except RecursionError:
        return True


def _is_resource(value: object, inert: set[int]) -> bool:
    """``inert`` has the ids of what is known to hold nothing live, and is added to."""
    if not _can_close(type(value)):
        return False
    # A lock of its own is no sign, since data has those too.
    seen = {id(part) for part in _parts(value).values() if isinstance(part, _LOCKS)}
    held = [value]
    for each in held:
        is_known = id(each) in seen or id(each) in inert or hasattr(type(each), "__array__")
        if not (is_known or isinstance(each, _ELSEWHERE)):
            seen.add(id(each))
            try:
                each.__reduce_ex__(4)
            except Exception:
                return True
            held += gc.get_referents(each)  # with what its class would leave out of a copy
    inert |= seen
    return False
