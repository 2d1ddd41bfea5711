"""A served run's events, as its watchers read them.

The log takes the place of a session's reader, and holds nobody up. Whatever it has gathered is
*sealed* into a row whenever the journal is saved, and committed with that. So the stored log never
says more or less than the journal: a reply is finished in both, or in neither. For that, the
event which ends a reply is kept back for as long as middleware has the reply and the agent has not.

Each claim of a run is an *attempt*, whose rows are numbered from 0. A watcher's place is an
attempt, a row and a count of events. It means the same in memory and in the database, so a watcher
in this process reads the newest rows from memory, and goes to the database when it falls behind.
"""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar, get_args

import attrs
import trio
from trio.lowlevel import ParkingLot

from trio_agents._convert.jsonable import jsonable
from trio_agents._convert.strict import structure
from trio_agents._format import events, values
from trio_agents._format.events import Event
from trio_agents._graph.node import Node
from trio_agents._run.channel import CAPACITY, Channel
from trio_agents._run.context import current_invocation
from trio_agents.store._rows import CONVERTER, Writes, reading
from trio_agents.store._tables import LOG

T = TypeVar("T")

_UNSAVED_EVENTS = 1024  # after which the run waits for the database
_ROWS_IN_MEMORY = 3
_CLASSES = {cls.__name__: cls for cls in get_args(Event)}
_STEPS = events.RequestFinished, events.ToolFinished
_ENDINGS = events.Completed, events.Failed, events.Paused
TEXTS = events.Token, events.Reasoning


def log_row(run: int, attempt: int, row: int) -> str:
    return f"{LOG}{run}/{attempt:09}{row:012}"


def ending_of(flow: Node, kind: Callable[..., T], *fields: object) -> T:
    """The last event of a run, which is its root's."""
    return kind(flow.name, (flow.name,), *fields)


class Log(Channel):
    def __init__(self, run: int, attempt: int, known: values.Known) -> None:
        super().__init__()
        self.run = run
        self.attempt = attempt
        self.rows: dict[int, list[Event]] = {0: []}
        self.open_row = 0
        self.has_progressed = False
        """Whether the sealed rows tell of a step that finished."""
        self.watchers = ParkingLot()
        self.news = trio.Event()
        """Set while there is something to seal."""
        self.ended = trio.Event()
        self.save: Callable[[], Awaitable[None]] = trio.lowlevel.checkpoint
        self._known = known
        self._open = self.rows[0]
        self._unaccepted: dict[tuple[str, ...], tuple[Event, Callable[[], bool]]] = {}

    def put(self, event: Event) -> bool:
        if type(event) in _ENDINGS:  # a watcher is given the one that was committed
            self.ended.set()
            return False
        if self._unaccepted and event.path in self._unaccepted:
            ending, is_accepted = self._unaccepted.pop(event.path)
            if is_accepted() or getattr(event, "outcome", None) != "cancelled":
                self._open.append(ending)
        if type(event) is events.RequestFinished and (agent := current_invocation()) is not None:
            record, state = agent.record, agent.record.state
            self._unaccepted[event.path] = event, lambda: record.state is not state
            return False
        self._open.append(event)
        # A guard may yet turn a stage away. A chat's steps have no path, and other events follow.
        if type(event) is not events.StageStarted and event.path:
            self.news.set()
        if self.watchers:
            self.watchers.unpark_all()
        return len(self._open) % CAPACITY == 0

    async def announce(self, event: Event) -> None:
        self.put(event)

    async def wait_for_room(self) -> None:
        await trio.lowlevel.checkpoint()
        if len(self._open) >= _UNSAVED_EVENTS:
            await self.save()

    def seal(self) -> Writes:
        sealed = self._open
        for path in [path for path, (_, is_accepted) in self._unaccepted.items() if is_accepted()]:
            sealed.append(self._unaccepted.pop(path)[0])
            self.watchers.unpark_all()
        if not sealed:
            return {}
        name = log_row(self.run, self.attempt, self.open_row)
        self.open_row += 1
        self._open = self.rows[self.open_row] = []
        self.rows.pop(self.open_row - _ROWS_IN_MEMORY, None)
        if self.news.is_set():
            self.news = trio.Event()
        self.has_progressed = self.has_progressed or any(map(is_step, sealed))
        return {name: write_events(sealed, self._known)}

    def close(self) -> None:
        self.closed = True
        self.ended.set()
        self.watchers.unpark_all()


def is_step(event: Event) -> bool:
    return isinstance(event, _STEPS) or getattr(event, "outcome", None) == "completed"


def write_events(given: Iterable[Event], known: values.Known) -> bytes:
    """Each is ``[class, agent, path, time, fields]``. Tokens in a row are one, with a list."""
    entries: list[list[Any]] = []
    for event in given:
        head = [type(event).__name__, event.agent, event.path]
        if not isinstance(event, TEXTS):
            fields = {
                field.name: _write(getattr(event, field.name), field.type, known)
                for field in _fields_of(type(event).__name__)
            }
            entries.append([*head, event.time, fields])
        elif entries and entries[-1][:3] == head:
            entries[-1][-1].append(event.text)
        else:
            entries.append([*head, event.time, [event.text]])
    return json.dumps(entries, separators=(",", ":")).encode()


def read_events(data: bytes, known: values.Known) -> list[Event]:
    """Raises `ContinuationError` if they are damaged."""
    found: list[Event] = []
    with reading():
        for name, agent, path, time, rest in json.loads(bytes(data)):
            cls = _CLASSES[name]
            make = functools.partial(cls, agent, tuple(path), time=time)
            texts = [agent, *path, *(rest if cls in TEXTS else ())]
            if not all(isinstance(text, str) for text in texts):
                raise TypeError(f"a {name} has something else in the place of a text")
            if cls in TEXTS:
                found += map(make, rest)
            else:
                fields = _fields_of(name)
                found.append(make(**{f.name: _read(rest[f.name], f.type, known) for f in fields}))
    return found


@functools.cache
def _fields_of(name: str) -> list[attrs.Attribute[Any]]:
    """Not a stage's input, which no guard has passed yet."""
    fields = attrs.fields(attrs.resolve_types(_CLASSES[name]))
    return [field for field in fields if field.name not in ("agent", "path", "time", "input")]


def _is_the_users(kind: Any) -> bool:
    """Whether a field of this type holds what users' code made, and so may hold anything."""
    inner = kind, *get_args(kind)
    return any(k is Any or (isinstance(k, type) and issubclass(k, BaseException)) for k in inner)


def _write(value: Any, kind: Any, known: values.Known) -> Any:
    if not _is_the_users(kind):
        return CONVERTER.unstructure(value, kind)
    with contextlib.suppress(Exception):  # a watcher is no reason for a run to fail
        data = values.store(value, known, functools.partial(jsonable, otherwise=repr))
        if isinstance(value, Exception):
            data["value"]["attributes"].pop("continuation", None)  # the key has it
        return data
    return f"<{type(value).__name__}>"


def _read(data: Any, kind: Any, known: values.Known) -> Any:
    if not _is_the_users(kind):
        return structure(CONVERTER, data, kind)
    with contextlib.suppress(Exception):  # the watcher's flow may lack a class
        return values.restore(data, known)
    return data
