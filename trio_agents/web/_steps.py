"""A reply as *steps*, which belong to neither protocol, and how a protocol spells them. No I/O.

The run's holder makes the steps, once, and they are stored. A response spells them as its
protocol's chunks. `Chat.history` spells them in the same way, and folds the chunks into messages as
the client does. So what a page loads cannot differ from what it was sent.

A step is a name and its arguments, as JSON data, and the method of that name spells it. If the name
starts with ``span`` or ``call``, the first argument is an id. These are a stored format.

A reply may go on after it has paused or failed. So a step that ends it is spelt only if no other
follows, and a replay runs through the pauses as if they had not been.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Protocol, TypeAlias

import attrs

from trio_agents.web._posts import ChatPost

Step: TypeAlias = Sequence[Any]
Steps: TypeAlias = Iterator[Step]
Json: TypeAlias = dict[str, Any]
Chunks: TypeAlias = Iterator[Json]

_ENDINGS = "completed", "paused", "ended"
_PASSING = "stage_started", "stage_finished", "progress"
_ADDING = "call_opened", "call_grew", "call_ready", "source"
CLOSING = "span_closed", "call_succeeded", "call_failed", "call_denied", "call_answered"


@attrs.define
class Span:
    """A stretch of one agent's answer, or of its reasoning."""

    id: str
    kind: str
    agent: str
    place: str
    """Its agent's path."""
    pieces: list[str] = attrs.Factory(list)


@attrs.define
class PageCall:
    id: str
    name: str
    agent: str
    place: str
    arguments: Any = None
    """``None`` while they are arriving."""
    has_fragments: bool = False
    pending_id: str | None = None
    """Set while it waits for a person, or for the page."""
    is_the_pages: bool = False
    decision: Json | None = None
    """The page's."""

    def chunk(self, kind: str, **fields: object) -> Json:
        return {"type": kind, "toolCallId": self.id, **fields}


class Outline:
    """Where a reply stands after some steps."""

    def __init__(self, steps: Iterable[Step] = ()) -> None:
        self.id = self.seed = ""
        self.spans: dict[str, Span] = {}
        self.calls: dict[str, PageCall] = {}
        """Those with no result yet."""
        self.every: dict[str, Any] = {}
        """Each span, call and source, open or not."""
        self.asked: dict[str, PageCall] = {}
        """Each call that has ever waited, by its pending id."""
        self.ending: Step | None = None
        for step in steps:
            self.note(step)

    def note(self, step: Step) -> Any:
        """Give the span or the call that it is about, if any."""
        name, id, *fields = step
        self.ending = step if name in _ENDINGS else None
        if name == "reply":
            self.id, self.seed = id, fields[0]
        elif name == "source":
            self.every[id] = None
        elif name == "span_opened":
            self.every[id] = self.spans[id] = Span(id, *fields)
        elif name == "call_opened":
            self.every[id] = self.calls[id] = PageCall(id, *fields)
        if not name.startswith(("span", "call")):
            return None
        about = self.every[id]
        if name == "span_grew":
            about.pieces += fields
        elif name == "call_grew":
            about.has_fragments = True
        elif name == "call_ready":
            [about.arguments] = fields
        elif name == "call_asked":
            about.pending_id, about.is_the_pages = fields
            self.asked[about.pending_id] = about
        elif name == "call_decided":
            about.pending_id, about.decision = None, fields[1]
        elif name in CLOSING:
            self.spans.pop(id, None)
            self.calls.pop(id, None)
        return about

    @property
    def waiting(self) -> list[PageCall]:
        return [call for call in self.calls.values() if call.pending_id is not None]

    @property
    def is_carrying_out(self) -> bool:
        """Whether a call that the page has approved has yet to finish."""
        decided = (call for call in self.asked.values() if call.id in self.calls)
        return any(call.decision and call.decision["approved"] for call in decided)

    @property
    def last_text(self) -> str:
        spans = (each for each in reversed(self.every.values()) if isinstance(each, Span))
        return next(("".join(span.pieces) for span in spans), "")


def to_keep(steps: list[Step]) -> list[Step]:
    """Those that leave a trace on the page, with tokens joined."""
    kept: list[Step] = []
    lasting = (step for step in steps if step[0] not in _PASSING)
    for head, group in itertools.groupby(lasting, lambda s: s[0].endswith("_grew") and s[:2]):
        same = list(group)
        kept += [[*head, "".join(step[2] for step in same)]] if head else same
    return kept


class Spelling(Protocol):
    """What each protocol has, besides a method for each step."""

    @staticmethod
    def read(body: Json) -> ChatPost:
        """Read a request of this protocol. Raises `Refused`."""

    @staticmethod
    def question(id: str, parts: list[Any]) -> Json:
        """The user's message. Each part is a text, or a file's type, base64 and name."""

    @staticmethod
    def fold(chunks: Iterable[Json]) -> list[Json]:
        """The messages that the client makes of a reply's chunks."""

    def start(self) -> Chunks: ...

    def failed(self, message: str) -> Chunks:
        """End the stream with an error, and close nothing."""


class Speller(Spelling):
    """One stream. Call `begin`, `spell` for the steps that follow, and `finish`."""

    example: ClassVar[str]
    """The least body that posts a message."""
    headers: ClassVar[Mapping[str, str]] = {}
    trailer: ClassVar[bytes] = b""
    needs_history: ClassVar[bool] = False
    """Whether a client that resumes keeps its copy of the reply, and so needs a `reset`."""

    def __init__(self, post: ChatPost, is_for_history: bool = False) -> None:
        self.outline = Outline()
        self._post = post
        self._is_for_history = is_for_history
        self._had = post.characters
        self._unsent: dict[str, list[Json]] = {}
        """The openings of texts of which the page has had all so far."""

    def begin(self, steps: Sequence[Step], is_behind: bool = False) -> Chunks:
        """Start, and send whatever the page lacks of the reply so far.

        A page that decides has all up to that pause. If it was cut off and posts again, it has
        more, and if the stream ``is_behind`` the page, it may have some of those that follow.
        """
        self.outline.id = Outline(steps).id
        yield from self.start()
        ids = {verdict.id for verdict in self._post.verdicts}
        known, is_asked = len(steps) if ids else 0, False
        for count, (name, *fields) in enumerate(steps, 1):
            is_asked |= name == "call_asked" and not ids.isdisjoint(fields[:2])
            if is_asked and name == "paused":
                known, is_asked = count, False
        list(self.spell(steps[:known]))
        yield from self.spell(steps[known:])
        if not is_behind:
            self._had = 0

    def reset(self, earlier: list[Json], reply: list[Json]) -> Chunks:
        yield from ()

    def spell(self, steps: Iterable[Step]) -> Chunks:
        for step in steps:
            name, id, *fields = step
            about = self.outline.note(step)
            method = getattr(self, f"_{name}", None)
            if self.outline.ending is not None or method is None:
                continue
            if name == "span_grew":
                fields, self._had = [fields[0][self._had :]], max(self._had - len(fields[0]), 0)
                if not fields[0]:
                    continue
                yield from self._unsent.pop(id, ())
            chunks = list(method(about or id, *fields))
            if name == "span_opened" and self._had:
                self._unsent[id] = chunks
            elif name == "span_closed" and id in self._unsent:
                del self._unsent[id]
            elif not (name in _ADDING and id in self._post.shown):
                yield from chunks

    def finish(self) -> Chunks:
        if self.outline.ending is not None:
            name, *fields = self.outline.ending
            yield from getattr(self, f"_{name}")(*fields)
