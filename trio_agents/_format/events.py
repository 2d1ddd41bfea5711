"""What a session's reader sees."""

from __future__ import annotations

import time
from typing import Any, Literal, TypeAlias

import attrs

from trio_agents._convert.jsonable import jsonable
from trio_agents._format.snapshot import Snapshot
from trio_agents._values.approvals import Decision
from trio_agents._values.errors import ProviderError
from trio_agents._values.messages import Citation
from trio_agents._values.usage import Usage

# Marks a field that `to_jsonable` leaves out, since it may hold what users wrote.
_LOCAL = {"local": True}


@attrs.frozen(repr=False)
class _Event:
    agent: str
    """The name of the stage that it comes from."""
    path: tuple[str, ...]
    """The way from the root to one invocation of that stage, and to no other."""
    time: float = attrs.field(factory=time.time, kw_only=True, eq=False, repr=False)
    """When it happened, in seconds since the Unix epoch."""

    def __repr__(self) -> str:
        # Once for all: to make one for each class would take a hundredth of the time to start.
        names = [field.name for field in attrs.fields(type(self)) if field.repr]
        return f"{type(self).__name__}({', '.join(f'{n}={getattr(self, n)!r}' for n in names)})"

    def to_jsonable(self) -> dict[str, Any]:
        """The fields as JSON data, with the class's name under ``"type"``.

        An error becomes its type and message, and a value that JSON cannot hold its ``repr``.
        `StageStarted.input`, `StageStarted.is_inner` and `StageFinished.error` are left out.
        """
        data: dict[str, Any] = {"type": type(self).__name__}
        for field in attrs.fields(type(self)):
            if "local" in field.metadata:
                continue
            value = getattr(self, field.name)
            if isinstance(value, Snapshot):
                data[field.name] = value.to_jsonable()
            else:
                data[field.name] = jsonable(value, otherwise=_shown)
        return data


def _shown(value: object) -> object:
    if isinstance(value, BaseException):
        return {"type": type(value).__name__, "message": str(value)}
    return repr(value)


@attrs.frozen(repr=False)
class StageStarted(_Event):
    """A stage has been invoked.

    A stage is inner if its output is not the flow's: a step before the last, a loop's round, a
    voter, a forum's member, or a stage that a tool, a hook or a function calls.
    """

    input: Any = attrs.field(default=None, kw_only=True, hash=False, repr=False, metadata=_LOCAL)
    is_inner: bool = attrs.field(default=False, kw_only=True, metadata=_LOCAL)
    """Whether its output is not the flow's, as a draft's or a tool's is not."""


@attrs.frozen(repr=False)
class StageFinished(_Event):
    """A stage has ended, and so has everything under it."""

    outcome: Literal["completed", "failed", "cancelled"]
    output: Any
    """``None`` unless it completed."""
    usage: Usage
    """What it and everything under it spent."""
    error: BaseException | None = attrs.field(
        default=None, kw_only=True, repr=False, metadata=_LOCAL
    )
    """``None`` unless it failed."""


@attrs.frozen(repr=False)
class RequestStarted(_Event):
    """A request will be sent, or a coding CLI launched, once the reader asks for the next event."""

    model: str
    """As ``"provider:name"``."""


@attrs.frozen(repr=False)
class RequestFinished(_Event):
    """A whole reply has come. It is in the session's continuation and usage."""

    model: str
    usage: Usage
    citations: tuple[Citation, ...] = attrs.field(default=(), kw_only=True)
    """The sources that the reply cites."""


@attrs.frozen(repr=False)
class Retrying(_Event):
    """A request failed before any output, and will be sent again after ``delay`` seconds."""

    cause: ProviderError
    delay: float


@attrs.frozen(repr=False)
class Token(_Event):
    """The next piece of an answer, never empty."""

    text: str


@attrs.frozen(repr=False)
class Partial(_Event):
    """A typed answer so far. Only a session with ``partial=True`` has these.

    Once an answer is over 1 KB, one comes each time that it has grown by a 32nd, which keeps the
    cost in proportion to its length.
    """

    value: Any = attrs.field(hash=False)
    """JSON data that has not been checked. Its last string or number may be unfinished."""


@attrs.frozen(repr=False)
class OutputRejected(_Event):
    """The answer so far was turned down, and another follows. Only with ``partial=True``."""

    reason: str


@attrs.frozen(repr=False)
class Reasoning(_Event):
    """The next piece of a model's reasoning, never empty."""

    text: str


@attrs.frozen(repr=False)
class ToolCallDelta(_Event):
    """The next piece of a tool call's arguments, as JSON text."""

    call_id: str
    name: str
    fragment: str


@attrs.frozen(repr=False)
class ToolStarted(_Event):
    """A tool will run once the reader asks for the next event. A CLI's own is only reported.

    A call that was invalid or denied is announced too, and then finishes with an error.
    """

    call_id: str
    name: str
    arguments: dict[str, Any] = attrs.field(hash=False)
    decision: Decision | None = attrs.field(default=None, kw_only=True)
    """What was decided, if the call needed approval."""


@attrs.frozen(repr=False)
class ToolFinished(_Event):
    """A tool has returned ``result``, or the model is given it as an error."""

    call_id: str
    name: str
    arguments: dict[str, Any] = attrs.field(hash=False)
    result: Any
    is_error: bool


@attrs.frozen(repr=False)
class Progress(_Event):
    """What a function or a tool gave to `Context.emit`."""

    value: Any


@attrs.frozen(repr=False)
class Completed(_Event):
    """The last event of a run that succeeded."""

    output: Any
    usage: Usage


@attrs.frozen(repr=False)
class Failed(_Event):
    """The last event of a run that failed. A session's next read raises ``error``."""

    error: Exception


@attrs.frozen(repr=False)
class Paused(_Event):
    """The last event of a run that paused."""

    snapshot: Snapshot


Event: TypeAlias = (
    StageStarted
    | StageFinished
    | RequestStarted
    | RequestFinished
    | Retrying
    | Token
    | Partial
    | OutputRejected
    | Reasoning
    | ToolCallDelta
    | ToolStarted
    | ToolFinished
    | Progress
    | Completed
    | Failed
    | Paused
)
