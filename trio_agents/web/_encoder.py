"""From a run's events to the steps of a reply, with no I/O. See `_steps`.

Both protocols show a reply as texts and tool calls that are opened, added to and closed, and their
clients refuse a stream that gets this order wrong. A run's events have no such order: agents talk
at once, a race's loser stops in mid-word, and a pause cuts a call in two. So `Encoder` keeps what
is open, and closes it in time.

What is open or closed follows the events themselves. What is *said* comes only from what the view
returned for each, so that a view can hide anything without breaking the stream.

A text stays open after its request, until it is known whether it stands or is *cut*: it was left
unfinished, or turned down, or its stage failed. A call with no result is given up when a stage
around it completes or fails. A pause only cancels stages, so the calls that are left then wait.

A call's id. Models repeat their ids, and a page would merge such calls. Ours is a digest of the
reply's seed, the agent's path and the model's id, with a number if the reply already has that one.
So a call that is resumed can be found again among those that are open. A resumed path may be
numbered anew, as after a retry or a hand-back, so half of the digest leaves that out. A question is
shown as a call too, under the id that the run gave it, which never repeats.
"""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from trio_agents._format import events
from trio_agents._values.messages import AssistantMessage
from trio_agents.web._page_tool import is_the_pages, pending_in
from trio_agents.web._posts import digest
from trio_agents.web._steps import CLOSING, Outline, PageCall, Span, Step, Steps

Path: TypeAlias = tuple[str, ...]
Shown: TypeAlias = Mapping[str, Any]

RUN_FAILED = "The run failed."
RUN_STOPPED = "The run was stopped."
RUN_CUT = "The reply was cut short."
CALL_FAILED = "The call failed."
CALL_UNFINISHED = "The call did not finish."

_WAITING = "call_asked", "call_decided", "call_suspended"
_HALF = 12  # characters of a digest


class Encoder:
    """It goes on from a reply's ``earlier`` steps. Pass what each method gives through `take`."""

    def __init__(self, earlier: Iterable[Step]) -> None:
        self.outline = Outline(earlier)
        self._spans: dict[Path, Span] = {}
        self._whole: set[str] = set()
        self._calls = {id.partition("-")[0]: call for id, call in self.outline.calls.items()}
        """Those with no result yet, by their digest."""
        self._calls_at: defaultdict[Path, list[str]] = defaultdict(list)
        self._stages: set[Path] = set()
        self._inherited: defaultdict[str, list[str]] = defaultdict(list)
        """The digests of the calls that were open already, by their first half."""
        for key in self._calls:
            self._inherited[key[:_HALF]].append(key)

    def take(self, steps: Iterable[Step]) -> list[Step]:
        """Each step is noted before the next is made."""
        taken = []
        for step in steps:
            self.outline.note(step)
            taken.append(step)
        return taken

    def recover(self, replies: Sequence[AssistantMessage] = ()) -> Steps:
        """Close what was arriving when the last holder died.

        What is in the journal's ``replies`` had arrived, though no event had yet said so.
        """
        for span in list(self.outline.spans.values()):
            text = "".join(span.pieces)
            yield "span_closed", span.id, not any(reply.text.endswith(text) for reply in replies)
        ids = [call.id for reply in replies for call in reply.tool_calls]
        for key, call in list(self._calls.items()):
            path = tuple(call.place.split("/"))
            if call.arguments is None and all(
                key != _digest(self.outline.seed, path, id) for id in ids
            ):
                yield from self._give_up(key)

    def feed(self, event: events.Event, shown: Shown | None) -> Steps:
        """The steps for ``event``, of which the view has made ``shown``."""
        said, path = shown or {}, event.path
        match event:
            case events.Token():
                yield from self._say("text", event, said.get("text"))
            case events.Reasoning():
                yield from self._say("reasoning", event, said.get("text"))
            case events.ToolCallDelta() if shown is not None and event.call_id:
                yield from self._stream_call(event, shown)
            case events.ToolStarted():
                yield from self._start_call(event, shown)
            case events.ToolFinished():
                yield from self._finish_call(event, said)
            case events.StageStarted():
                self._stages.add(path)
                yield from self._give_up_at(())  # those of a run that a new message has replaced
                if shown is not None:
                    yield "stage_started", "/".join(path)
            case events.StageFinished():
                is_cut = {"completed": False, "failed": True}.get(event.outcome)
                yield from self._close_span(path, is_cut)
                if event.outcome == "cancelled":  # maybe by a pause: the stage above will tell
                    above = path[:-1] if path[:-1] in self._stages else path[:-2]  # past a call
                    self._calls_at[above] += self._calls_at.pop(path, ())
                yield from self._give_up_at(path)
                yield "stage_finished", "/".join(path)
            case events.OutputRejected():
                yield from self._close_span(path, True)
            case events.RequestStarted():
                # An agent that asks again has given up whatever it had left open.
                yield from self._close_span(path, None)
                yield from self._give_up_at(path)
            case events.RequestFinished():
                if path in self._spans:
                    self._whole.add(self._spans[path].id)
                yield from self._cite(said.get("citations") or ())
            case events.Progress() if shown is not None:
                yield "progress", event.agent, shown.get("value")
            case events.Completed():
                yield from self._close_all(is_cut=False)
                yield "completed", said.get("output")
            case events.Paused():
                yield from self._pause(event, said.get("pending") or ())

    def end(self, mark: str, reason: str, message: object = None) -> Steps:
        """The reply was ``"stopped"`` or ``"cut"``, or has ``"failed"``.

        The ``reason`` goes in its mark. The stream's error is the view's ``message``, if any.
        """
        yield from self._close_all(is_cut=None)
        yield "ended", mark, reason, str(message or reason)

    def _say(self, kind: str, event: events.Event, text: object) -> Steps:
        if not text:
            return
        path = event.path
        if path not in self._spans or self._spans[path].kind != kind:
            yield from self._close_span(path, False)
            id = f"{self.outline.seed or self.outline.id}-{len(self.outline.every)}"
            yield "span_opened", id, kind, event.agent, "/".join(path)
            self._spans[path] = self.outline.spans[id]
        yield "span_grew", self._spans[path].id, str(text)

    def _close_span(self, path: Path, is_cut: bool | None) -> Steps:
        """With ``None``, it is cut unless its request has finished."""
        if (span := self._spans.pop(path, None)) is not None:
            yield "span_closed", span.id, span.id not in self._whole if is_cut is None else is_cut

    def _cite(self, citations: Iterable[Shown]) -> Steps:
        for citation in citations:
            url, title = citation.get("url"), citation.get("title")
            if not re.match("(?i)https?://", str(url)):  # a page will make a link of it
                url = None
            id = digest(self.outline.seed, url or title)
            if (url or title) and id not in self.outline.every:
                yield "source", id, url, title

    def _open_call(self, key: str, agent: str, path: Path, name: object) -> Steps:
        if key in self._calls:
            return
        id = f"{key}-{len(self.outline.every)}" if key in self.outline.every else key
        yield from self._close_span(path, False)
        yield "call_opened", id, str(name or "tool"), agent, "/".join(path)
        self._calls[key] = self.outline.calls[id]
        self._calls_at[path].append(key)

    def _stream_call(self, event: events.ToolCallDelta, shown: Shown) -> Steps:
        key = _digest(self.outline.seed, event.path, event.call_id)
        yield from self._open_call(key, event.agent, event.path, shown.get("name"))
        call = self._calls[key]
        if call.arguments is None and shown.get("fragment"):
            yield "call_grew", call.id, str(shown["fragment"])

    def _take_over(self, key: str) -> None:
        """If this call is open, under this digest or an earlier one, go on with it."""
        earlier = self._inherited[key[:_HALF]]
        if key in earlier:
            earlier[:] = [other for other in earlier if other != key]
        while earlier and key not in self._calls:
            call = self._calls.pop(earlier.pop(), None)
            if call is not None:
                self._calls[key] = call

    def _start_call(self, event: events.ToolStarted, shown: Shown | None) -> Steps:
        key = _digest(self.outline.seed, event.path, event.call_id)
        self._take_over(key)
        yield from self._close_span(event.path, False)
        if shown is not None:
            yield from self._open_call(key, event.agent, event.path, shown.get("name"))
        if key in self._calls:
            self._calls_at[event.path].append(key)  # an earlier holder may have opened it
            yield from self._end_arguments(self._calls[key], shown and shown.get("arguments"))

    def _end_arguments(self, call: PageCall, arguments: object) -> Steps:
        if call.arguments is None:
            yield "call_ready", call.id, arguments or {}

    def _finish_call(self, event: events.ToolFinished, shown: Shown) -> Steps:
        call = self._calls.pop(_digest(self.outline.seed, event.path, event.call_id), None)
        if call is None or call.id not in self.outline.calls:  # the page has given its result
            return
        yield from self._end_arguments(call, shown.get("arguments"))
        # A decision stays on the server, unless it is the page's own.
        if event.is_error and call.decision and not call.decision["approved"]:
            yield "call_denied", call.id
        elif shown.get("is_error", event.is_error):  # the page may know it by its approval alone
            yield "call_failed", call.id, str(shown.get("result") or CALL_FAILED)
        else:
            yield "call_succeeded", call.id, shown.get("result")

    def _give_up(self, key: str) -> Steps:
        call = self._calls.pop(key, None)
        if call is not None and call.id in self.outline.calls:
            if call.pending_id is not None:
                yield "call_decided", call.id, call.pending_id, None
            yield "call_failed", call.id, CALL_UNFINISHED

    def _give_up_at(self, path: Path) -> Steps:
        for key in self._calls_at.pop(path, ()):
            yield from self._give_up(key)

    def _close_all(self, is_cut: bool | None) -> Steps:
        for path in list(self._spans):
            yield from self._close_span(path, is_cut)
        yield from self.recover()
        for key in list(self._calls):
            yield from self._give_up(key)

    def _pause(self, event: events.Paused, shown: Any) -> Steps:
        by_id = {each["id"]: each for each in shown}
        for asked, pending in zip(event.snapshot.pending, pending_in(event.snapshot), strict=True):
            if pending.id not in by_id:
                continue
            key = pending.tool_call_id
            if not pending.is_question:
                key = _digest(self.outline.seed, pending.path, key)
            self._take_over(key)
            seen = by_id[pending.id]
            yield from self._open_call(key, pending.path[-1], pending.path, seen.get("name"))
            call = self._calls[key]
            yield from self._end_arguments(call, seen.get("arguments"))
            if call.pending_id != pending.id:
                yield "call_asked", call.id, pending.id, is_the_pages(asked)
        for key, call in list(self._calls.items()):
            if call.pending_id is not None and call.pending_id not in by_id:
                yield from self._give_up(key)  # as when its racer has lost since it asked
        # The others wait too, such as the call of an agent whose own call needs approval.
        for call in self.outline.calls.values():
            if call.pending_id is None:
                yield from self._end_arguments(call, None)
                yield "call_suspended", call.id
        for path in list(self._spans):
            yield from self._close_span(path, None)
        yield "paused", None


def what_stands(steps: Sequence[Step]) -> Steps:
    """What a regeneration keeps of a reply: the calls that finished, and the words before them.

    The page has thrown its copy away, so they are told as if none had ever waited for it.
    """
    closed: set[str] = set()
    standing: set[str] = set()
    end = 0
    for count, (name, id, *fields) in enumerate(steps, 1):
        if name in CLOSING and fields != [CALL_UNFINISHED]:
            closed.add(id)
            if name != "span_closed":
                standing |= closed
                closed, end = set(), count
    for name, id, *fields in steps[:end]:
        if name == "call_answered":
            _, output, error = fields
            yield ("call_succeeded", id, output) if error is None else ("call_failed", id, error)
        elif name == "source" or (
            name.startswith(("span", "call")) and id in standing and name not in _WAITING
        ):
            yield name, id, *fields


def is_call_id(id: str) -> bool:
    """Whether it looks like one that we have given to a model's call."""
    return bool(re.fullmatch(rf"[0-9a-f]{{{2 * _HALF}}}(-\d+)?", id))


def _digest(seed: str, path: Path, call_id: str | None) -> str:
    unnumbered = tuple([re.sub(r"#\d+$", "", segment) for segment in path])
    halves = [hashlib.sha256((seed + ascii((way, call_id))).encode()) for way in (unnumbered, path)]
    return "".join([half.hexdigest()[:_HALF] for half in halves])
