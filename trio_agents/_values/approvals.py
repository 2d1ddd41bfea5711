"""A tool call that waits for a person, and what that person decided."""

from __future__ import annotations

from typing import Any

import attrs

from trio_agents._values.errors import ContinuationError


@attrs.frozen
class PendingCall:
    """A tool call that waits for a decision. Its ``arguments`` are yours to change."""

    id: str
    """Unique within the run, unlike the model's own id for the call."""
    path: tuple[str, ...]
    """The path of the agent that made the call."""
    name: str
    arguments: dict[str, Any] = attrs.field(hash=False)
    tool_call_id: str = attrs.field(default="", kw_only=True)
    """The model's id for the call, which its events have as ``call_id``."""

    @property
    def is_question(self) -> bool:
        """Whether it comes from `Context.ask`, and not from a tool that is named ``ask``."""
        return self.tool_call_id == question_id(self.id)


def question_id(pending_id: str) -> str:
    """The ``tool_call_id`` of a question. A model cannot forge it, as it never sees ``id``."""
    return f"ask_{pending_id[:16]}"


@attrs.frozen
class Decision:
    """What was decided about a call that needed approval."""

    approved: bool
    reason: str = ""
    """Why it was denied, if that was said."""
    edited: tuple[str, ...] = ()
    """The names of the arguments that whoever approved it changed, added or left out."""


@attrs.frozen(repr=False)
class Ruling:
    """A `Decision` as the journal has it, with all that it takes to carry it out."""

    approved: bool
    arguments: dict[str, Any] = attrs.Factory(dict)
    reason: str = ""
    edited: tuple[str, ...] = ()
    answer: tuple[Any, ...] = ()
    """The one value, in the form of `values.store`, that stands in for running the tool."""

    @property
    def decision(self) -> Decision:
        return Decision(self.approved, self.reason, self.edited)


class InvalidDecision(ContinuationError):
    """A call was given arguments, or a question an answer, that do not fit."""

    def __init__(self, message: str, call: PendingCall | None = None) -> None:
        super().__init__(message)
        self.call = call
        """The call as it was when pending."""
