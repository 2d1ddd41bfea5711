"""What the holder of a thread's run does for the page. See `trio_agents.store._chat_run`."""

from __future__ import annotations

import base64
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from trio_agents import aio
from trio_agents._convert.jsonable import jsonable
from trio_agents._format import events
from trio_agents._format.parts import StatePart
from trio_agents._format.snapshot import Snapshot, contents_of
from trio_agents._values import errors
from trio_agents._values.approvals import PendingCall, question_id
from trio_agents._values.callbacks import call as call_back
from trio_agents._values.continuation import INTERRUPTED, NOT_RUN
from trio_agents._values.files import File
from trio_agents._values.messages import AssistantMessage, Text, UserMessage
from trio_agents._values.usage import NO_USAGE
from trio_agents.aio._crossing import CALLER
from trio_agents.store import Stopped
from trio_agents.store._minutes import Exchange
from trio_agents.store._turns import Outdated
from trio_agents.web._encoder import (
    RUN_CUT,
    RUN_FAILED,
    RUN_STOPPED,
    Encoder,
    is_call_id,
    what_stands,
)
from trio_agents.web._page_tool import checked_answer, is_the_pages
from trio_agents.web._posts import Refused, Verdict, new_id
from trio_agents.web._screen import WORD, PageScreen, View, first_cause, redact
from trio_agents.web._steps import Outline, Step, Steps, to_keep

OUTDATED = "The assistant has been updated since, so this cannot go on. Send a new message."
_RENEWS = {"day": "at midnight, UTC", "month": "on the first of the month"}
_LEFT_OUT = "It has been left out of the conversation."
# The provider's own words may hold anything, so they stay on the server.
_REASONS: dict[type[Exception], str] = {
    errors.ContextOverflow: f"That is too long for the model, or the conversation is. {_LEFT_OUT}",
    errors.Refusal: f"The model has declined to answer that. {_LEFT_OUT}",
    Exception: f"The model could not take that message, or a file in it. {_LEFT_OUT}",
}


class PageTeller:
    to_keep = staticmethod(to_keep)

    def __init__(
        self, flow: Any, earlier: Sequence[Any], view: View, inner: bool, approvals: bool
    ) -> None:
        self.earlier = earlier
        self.fault: Exception | None = None
        self._name = next((holder.name for holder in flow.holders()), flow.name)
        self._given_view = view
        self._approvals = approvals
        self._screen = PageScreen(view if view is redact else self._view, inner)
        self._encoder = Encoder(())
        self._answer_before = ""

    async def _view(self, event: events.Event) -> object:
        """It runs on the server's own loop, which the run's context knows."""
        view = self._given_view
        return await call_back(view if CALLER.get() is None else aio.wrap(view), event)

    @property
    def is_carrying_out(self) -> bool:
        return self._encoder.outline.is_carrying_out

    @staticmethod
    def question(input: object) -> list[Any]:
        if isinstance(input, UserMessage):
            input = input.parts
        parts = input if isinstance(input, list | tuple) else [input]
        return [_kept(part) for part in parts if part is not None]

    def decide(self, post: Any, steps: list[Step], paused: Snapshot | None) -> Snapshot | None:
        """Called under the thread's lease, so that of two equal posts only one finds the pause."""
        outline = Outline(steps)
        verdicts = _by_pending_id(post, outline)
        if _is_stale(post, steps, _calls_decided(verdicts, outline)):
            raise Refused(409, "This reply has changed. Reload the page.")
        if not verdicts:
            is_late = any(is_call_id(id) and id not in outline.every for id in post["calls"])
            status = 409 if is_late else 400
            raise Refused(status, "No tool of the page's is waiting for that result.")
        if paused is not None and (calls := [c for c in paused.pending if c.id in verdicts]):
            for call in calls:
                paused = self._decided(paused, call, verdicts[call.id])
            return paused
        if paused is not None and verdicts.keys() & contents_of(paused).decisions.keys():
            return paused
        # The server may have decided, and gone on. Then whatever the page says means "show me".
        known = [(outline.asked[id], each) for id, each in verdicts.items() if id in outline.asked]
        if known and all(
            _agrees(call.decision, each) and not call.pending_id for call, each in known
        ):
            return None
        raise Refused(409, "That call is not waiting for a decision.")

    @staticmethod
    def has_asked(post: Any, steps: list[Step]) -> bool:
        outline = Outline(steps)
        decided = _calls_decided(_by_pending_id(post, outline), outline)
        return bool(decided) and not _is_stale(post, steps, decided)

    def _decided(self, paused: Snapshot, call: PendingCall, verdict: Verdict) -> Snapshot:
        if is_the_pages(call) != (verdict.result_id is not None):
            raise Refused(400, "This call waits for its result from the page. Post that.")
        if not is_the_pages(call) and not self._approvals:
            raise Refused(403, "This call is not yours to decide. It is still waiting.")
        if not verdict.approved:
            return paused.deny(call.id, verdict.reason)
        if is_the_pages(call):
            return paused.answer(call.id, checked_answer(call, verdict.output, verdict.is_text))
        if call.is_question and call.arguments["schema"] != {"type": "boolean"}:
            raise Refused(403, "Only the server can answer this question. It is still waiting.")
        return paused.approve(call.id)

    def open(self, post: Any, steps: list[Step], resumed: Snapshot | None) -> list[Step]:
        if not steps:
            steps.append(("reply", post["reply"] if post else new_id(), new_id()))
        self._encoder = encoder = Encoder(steps)
        self._answer_before = encoder.outline.last_text
        waiting = {call.id for call in resumed.pending} if resumed else set()
        verdicts = _by_pending_id(post, encoder.outline)
        recovered = encoder.take(encoder.recover(_replies_in(resumed) if resumed else ()))
        return recovered + encoder.take(self._settle(waiting, verdicts))

    def carry_over(self, steps: list[Step]) -> list[Step]:
        return self._encoder.take(what_stands(steps))

    def _settle(self, waiting: set[str], verdicts: Mapping[str, Verdict]) -> Steps:
        """Say what has become of the calls that wait no more. For a question, no event will."""
        for id, call in self._encoder.outline.asked.items():
            if call.pending_id != id or id in waiting:
                continue
            verdict = verdicts.get(id)
            yield "call_decided", call.id, id, _decision_in(verdict)
            if verdict is not None and call.is_the_pages:
                error = None if verdict.approved else verdict.reason
                yield "call_answered", call.id, verdict.result_id, verdict.output, error
            elif call.id == question_id(id):
                yield "call_succeeded", call.id, {"status": "ended"}

    async def tell(self, event: events.Event) -> list[Step]:
        encoder, shown = self._encoder, None
        try:
            shown = None if self.fault else await self._show(event)
        except Exception as error:
            self.fault = error
        if isinstance(event, events.Failed):
            return closing(encoder, event.error, (shown or {}).get("message"))
        steps = []
        answer = event.output if isinstance(event, events.Completed) else None
        if shown and isinstance(answer, str) and self._screen.streamed(answer) is None:
            # A function or `catch` made it, or its tokens were hidden.
            text = str(shown.get("output") or "")
            if not self._answer_before.endswith(text):
                token = events.Token(event.agent, event.path, answer)
                steps = encoder.take(encoder.feed(token, {"text": text}))
        return steps + encoder.take(encoder.feed(event, shown))

    async def _show(self, event: events.Event) -> Mapping[str, Any] | None:
        shown = await self._screen.show(event)
        if not isinstance(shown, Mapping | None):
            raise errors.CompositionError(
                f"Chat(view=) returned {shown!r:.80}. Return a dict like redact(event), or None."
            )
        return shown if self._given_view is redact else jsonable(shown)

    def cut(self, is_stopped: bool) -> list[Step]:
        return closing(self._encoder, Stopped(RUN_STOPPED) if is_stopped else None)

    @staticmethod
    def refusal(error: Exception) -> Exception | None:
        error = first_cause(error)
        match error:
            case errors.ContextOverflow() | errors.Refusal():
                return error
            case errors.ProviderError(status=400 | 413 | 415 | 422):
                return error
            case errors.CompositionError() if "cannot take a file" in str(error):
                return error
        return None

    async def recall(self, turn: Exchange) -> None:
        """Tell its messages as the events that they once were."""
        turn.question = self.question(turn.messages[0]) if turn.messages else []
        # With no seed, a call that waits has the id which the release gave it.
        turn.steps = [("reply", f"{turn.id}-reply", "" if turn.snapshot else turn.id)]
        self._encoder = Encoder(turn.steps)
        for event in _events_in(turn, self._name):
            turn.steps += await self.tell(event)


def closing(encoder: Encoder, error: Exception | None, message: object = None) -> list[Step]:
    """End a reply that ``error`` has ended, or with none its holder. ``message`` is the view's."""
    mark, reason, cause = "failed", RUN_FAILED, error and first_cause(error)
    if isinstance(error, Stopped):
        mark, reason, message = "stopped", RUN_STOPPED, None
    elif error is None or isinstance(cause, errors.IncompleteResponse):
        mark, reason = "cut", RUN_CUT
    elif (refusal := PageTeller.refusal(error)) is not None:
        reason = next(words for kind, words in _REASONS.items() if isinstance(refusal, kind))
    elif isinstance(cause, errors.Blocked):
        reason = str(message or reason)
    elif isinstance(error, Outdated):
        reason = OUTDATED
    elif isinstance(cause, errors.BudgetExceeded) and (per := getattr(cause, "quota", None)):
        reason = f"You have used up your allowance for this {per}. It renews {_RENEWS[per]}."
    return encoder.take(encoder.end(mark, reason, message))


def _replies_in(snapshot: Snapshot) -> list[AssistantMessage]:
    """Those that its agents have, and have yet to ask past."""
    states = [part.state for part in contents_of(snapshot).all(StatePart)]
    last = [each for state in states for each in (state.reply, *state.continuation.messages[-1:])]
    return [message for message in last if isinstance(message, AssistantMessage)]


def _by_pending_id(post: Any, outline: Outline) -> dict[str, Verdict]:
    """The post's decisions, and those of its results that a page tool has asked for."""
    pages = {call.id: id for id, call in outline.asked.items() if call.is_the_pages}
    verdicts = [Verdict(*fields) for fields in post["verdicts"]] if post else []
    decisions = {each.id: each for each in verdicts if each.result_id is None}
    return decisions | {pages[v.id]: v for v in verdicts if v.result_id and v.id in pages}


def _calls_decided(verdicts: Mapping[str, Verdict], outline: Outline) -> set[str]:
    return {outline.asked[id].id for id in verdicts if id in outline.asked}


def _is_stale(post: Any, steps: list[Step], decided: set[str]) -> bool:
    """Whether the page lacks the calls whose results it would be sent.

    A regeneration may ask for the same decisions again, but gives their calls new ids.
    """
    shown = set(filter(is_call_id, post["calls"]))
    # A question keeps its id, so it is told by the calls that wait with it.
    later = itertools.dropwhile(lambda step: step[1] not in decided, steps)
    pause = itertools.takewhile(lambda step: step[0] != "paused", later)
    needed = set(filter(is_call_id, decided)) or {s[1] for s in pause if s[0] == "call_suspended"}
    return bool(shown and needed) and shown.isdisjoint(needed)


def _decision_in(verdict: Verdict | None) -> dict[str, Any] | None:
    if verdict is None or verdict.result_id is not None:
        return None
    return {"approved": verdict.approved} | ({"reason": verdict.reason} if verdict.reason else {})


def _agrees(decision: Mapping[str, Any] | None, verdict: Verdict) -> bool:
    return decision is None or decision["approved"] == verdict.approved


def _kept(part: object) -> object:
    if isinstance(part, File) and part.data is not None:
        return part.media_type, base64.b64encode(part.data).decode(), part.name
    return part.text if isinstance(part, Text) else str(part)


def _events_in(turn: Exchange, name: str) -> Iterator[events.Event]:
    where = name, (name,)
    for at, message in enumerate(turn.messages):
        if not isinstance(message, AssistantMessage):
            continue
        yield events.RequestStarted(*where, "")
        # A view that picks among tokens expects about a word in each.
        yield from (events.Token(*where, word) for word in WORD.findall(message.text))
        yield events.RequestFinished(*where, "", NO_USAGE, citations=message.citations)
        after = turn.messages[at + 1] if message.tool_calls else None
        results = {each.call_id: each for each in getattr(after, "results", ())}
        for call in message.tool_calls:
            fields, result = (*where, call.id, call.name, call.arguments), results[call.id]
            if not (turn.snapshot and result.text in (INTERRUPTED, NOT_RUN)):
                yield events.ToolStarted(*fields)
                yield events.ToolFinished(*fields, result.text, result.is_error)
    if turn.snapshot is not None:
        yield events.Paused(*where, turn.snapshot)
    elif turn.messages and isinstance(turn.messages[-1], AssistantMessage):
        yield events.Completed(*where, None, NO_USAGE)
