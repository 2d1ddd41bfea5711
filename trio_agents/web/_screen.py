"""What a page is shown of a run: no inner stage's work, and the rest through the view.

An answer goes out twice, as tokens and then as the output, and some outputs never were tokens. A
view that takes a password out of the tokens means the output too. So an output that the view
passes as it is gets the treatment that its tokens had, or would have had.

A call's arguments go out up to three times: in pieces, in a pause, and as the call starts. What the
view makes of the last holds for the other two.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import attrs

from trio_agents._convert import jsontext
from trio_agents._convert.jsonable import jsonable
from trio_agents._format import events
from trio_agents._values.approvals import PendingCall
from trio_agents._values.callbacks import call as call_back
from trio_agents._values.errors import Blocked
from trio_agents.web._page_tool import pending_in

View: TypeAlias = Callable[[events.Event], object]

_WORK = (
    events.Token
    | events.Reasoning
    | events.Partial
    | events.OutputRejected
    | events.ToolCallDelta
    | events.ToolStarted
    | events.ToolFinished
)
WORD = re.compile(r"\s*\S+|\s+")
_JSON_MARKS = re.compile(r'\\[nrt]|[][{}:,"]')


# Lists of what may go, so that a field that is added one day stays on the server.
_PUBLIC: dict[type, tuple[str, ...]] = {
    events.StageFinished: ("outcome",),
    events.Retrying: ("delay",),
    events.Token: ("text",),
    events.Reasoning: ("text",),
    events.Partial: ("value",),
    events.ToolCallDelta: ("call_id", "name", "fragment"),
    events.ToolStarted: ("call_id", "name", "arguments"),
    events.ToolFinished: ("call_id", "name", "is_error"),
    events.Progress: ("value",),
    events.Completed: ("output",),
}
_PUBLIC_OF_PENDING = ("id", "path", "name", "arguments")


def redact(event: events.Event) -> dict[str, Any]:
    """``event`` as JSON data, without what should stay on the server.

    That is errors, tools' results, stages' inputs, inner stages' outputs, models' names, usage,
    times and decisions. Of a snapshot only the ``pending`` calls are given, of a citation the
    ``url`` and ``title``, and of an error only the reason of a
    `~trio_agents.middleware.Blocked`, as ``message``.
    """
    kind = type(event)
    fields = {"type": kind.__name__} | _pick(event, ("agent", "path", *_PUBLIC.get(kind, ())))
    if isinstance(event, events.Paused):
        fields["pending"] = [_pick(call, _PUBLIC_OF_PENDING) for call in pending_in(event.snapshot)]
    if isinstance(event, events.RequestFinished) and event.citations:
        fields["citations"] = [_pick(each, ("url", "title")) for each in event.citations]
    if isinstance(event, events.Failed) and isinstance(error := first_cause(event.error), Blocked):
        fields["message"] = error.reason
    data: dict[str, Any] = jsonable(fields, otherwise=lambda value: f"<{type(value).__name__}>")
    return data


def first_cause(error: Exception) -> Exception:
    """What stops one branch of a race, as a guard does, stops them all."""
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    return error


def _pick(source: object, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names}


@attrs.define
class _TokenTrail:
    """One invocation's tokens, and the text that the page got for each."""

    tokens: list[str] = attrs.Factory(list)
    shown: list[str] = attrs.Factory(list)
    is_heard: bool = False
    is_changed: bool = False

    def add(self, token: str, shown: str) -> None:
        self.tokens.append(token)
        self.shown.append(shown)
        self.is_heard |= bool(shown)
        self.is_changed |= shown != token

    @property
    def is_censored(self) -> bool:
        """Whether the view picks among the tokens, rather than pass them all or hide them all."""
        return self.is_heard and self.is_changed

    def shown_of(self, ending: str) -> str | None:
        """What the page got of ``ending``, if the tokens end with that and it got any of them."""
        if not self.is_heard or not "".join(self.tokens).endswith(ending):
            return None
        start, length = len(self.tokens), 0
        while length < len(ending):
            start -= 1
            length += len(self.tokens[start])
        if self.shown[start:] == self.tokens[start:]:
            return ending
        return "".join(self.shown[start:])


class PageScreen:
    """Give it every event of one run, in order."""

    def __init__(self, view: View, inner: bool) -> None:
        self._view = view
        self._shows_inner = inner
        self._hidden: set[tuple[str, ...]] = set()
        self._speeches: defaultdict[tuple[str, ...], _TokenTrail] = defaultdict(_TokenTrail)

    async def show(self, event: events.Event) -> object:
        """The data to send for ``event``, or ``None``."""
        if isinstance(event, events.StageStarted) and event.is_inner and not self._shows_inner:
            self._hidden.add(event.path)
        if event.path in self._hidden:
            if isinstance(event, _WORK):
                return None
            if isinstance(event, events.RequestFinished):
                event = attrs.evolve(event, citations=())
            elif isinstance(event, events.StageFinished):
                event = attrs.evolve(event, output=None)
                self._hidden.remove(event.path)
        shown = await call_back(self._view, event)
        if isinstance(event, events.Token):
            self._speeches[event.path].add(event.text, _text_of(event, shown))
        if self._view is redact or not isinstance(shown, Mapping):
            return shown
        match event:
            case events.ToolCallDelta() if "fragment" in shown:
                return None  # the view may hide the arguments once it has them whole
            case events.Partial() if await self._withholds(event):
                return None
            case events.Paused() if isinstance(shown.get("pending"), list):
                calls = {call.id: call for call in pending_in(event.snapshot)}
                pending = [await self._pending(each, calls) for each in shown["pending"]]
                return {**shown, "pending": pending}
            # With any other output, the view has seen to it.
            case events.Completed() if shown.get("output", ...) == redact(event)["output"]:
                return {**shown, "output": await self._filtered(event, shown["output"])}
        return shown

    def streamed(self, answer: str) -> str | None:
        """What the page got of ``answer`` as tokens, or ``None`` if it did not come that way."""
        found = (speech.shown_of(answer) for speech in self._speeches.values())
        return next((shown for shown in found if shown is not None), None)

    async def _pending(self, shown: Any, calls: Mapping[str, PendingCall]) -> object:
        """``shown``, with only those arguments that the page would get if the call started."""
        call = calls.get(shown.get("id", "")) if isinstance(shown, Mapping) else None
        if call is None or call.is_question or shown.get("arguments") != call.arguments:
            return shown  # it is no call, or the view has seen to it
        fields = call.tool_call_id, call.name, call.arguments
        agent = re.sub(r"#\d+$", "", call.path[-1])
        started = await call_back(self._view, events.ToolStarted(agent, call.path, *fields))
        arguments = started.get("arguments", {}) if isinstance(started, Mapping) else {}
        return {**shown, "arguments": arguments}

    async def _filtered(self, event: events.Event, output: Any) -> object:
        if isinstance(output, str):
            streamed = self.streamed(output)
            if streamed is not None:
                return streamed
            return await self._word_by_word(event, output)
        # Data cannot have a piece cut out, so it goes whole or not at all.
        if any(speech.is_censored for speech in self._speeches.values()):
            return None
        text = jsontext.dumps(output).decode()
        text += " " + _JSON_MARKS.sub(" ", text)  # a word may come with its quotes, or without
        if await self._word_by_word(event, text) != text:
            return None
        return output

    async def _word_by_word(self, event: events.Event, text: str) -> str:
        if await self._hides_all(event):
            return text
        return "".join([await self._as_token(event, word) for word in WORD.findall(text)])

    async def _withholds(self, event: events.Event) -> bool:
        """Whether the view has kept back some of this stage's tokens for what they say."""
        speech = self._speeches[event.path]
        return speech.is_censored or (speech.is_changed and not await self._hides_all(event))

    async def _hides_all(self, event: events.Event) -> bool:
        """Whether it hides tokens whatever they say, to have answers sent whole."""
        return not await self._as_token(event, ".")

    async def _as_token(self, event: events.Event, text: str) -> str:
        token = events.Token(event.agent, event.path, text)
        return _text_of(token, await call_back(self._view, token))


def _text_of(token: events.Token, shown: object) -> str:
    if shown is None:
        return ""
    if isinstance(shown, Mapping) and ("text" in shown or shown.keys() <= redact(token).keys()):
        return str(shown.get("text") or "")
    return token.text  # in a form of the view's own
