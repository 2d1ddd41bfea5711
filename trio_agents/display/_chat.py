"""A conversation with a flow, in the terminal.

Each line that the user enters is one run. One task reads its events and also asks for the
approvals, so that a question never appears in the middle of a reply. A question that takes more
than yes or no pauses the run, which a new session resumes with the answer. Ctrl-C cancels that
task's current scope, which leaves the session as any cancellation does: with a valid continuation.
"""

from __future__ import annotations

import contextlib
import importlib.util
import signal
import sys
import threading
from collections.abc import AsyncIterator, Iterable
from typing import Any

import attrs
import trio

from trio_agents import Budget, Context, Continuation, Middleware, Session, Snapshot, Stage
from trio_agents._convert import jsontext
from trio_agents._extras import needs_extra
from trio_agents._format.events import Paused, Progress
from trio_agents._nursery import open_nursery
from trio_agents._stages.stage import checked_options
from trio_agents._values import checks, errors
from trio_agents._values.approvals import InvalidDecision, PendingCall
from trio_agents._values.usage import NO_USAGE, Usage
from trio_agents.display._keyboard import Pipe, Terminal
from trio_agents.display._text import spent
from trio_agents.display._transcript import Transcript, call_text

with needs_extra("display"):
    from rich.console import Console
    from rich.control import Control

_VERDICTS = {"y": True, "yes": True, "": False, "n": False, "no": False}


async def chat(
    flow: Stage[str, Any],
    *,
    budget: Budget | None = None,
    middleware: Iterable[Middleware] = (),
    console: Console | None = None,
) -> Continuation | None:
    """Talk to ``flow`` until standard input ends, and return the conversation.

    Replies are streamed, tool calls are shown, and approvals and `Context.ask` are put to the user.
    Ctrl-C stops the turn and keeps the conversation; Ctrl-D leaves. An `AgentError` is shown, and
    the chat goes on. Cancelling this ends the turn, and leaves the terminal as it was.

    :param budget: Binds each turn.
    :param middleware: For each turn. `Prices` is added, if its extra is installed.
    :param console: Where to write. The default is standard output.
    """
    checks.instance("chat()", flow, Stage, "an agent or another stage")
    keyboard = Terminal() if sys.stdin.isatty() and sys.stdout.isatty() else Pipe()
    layers = _with_prices(tuple(checked_options(middleware=middleware)["middleware"]))
    options = {"budget": budget, "middleware": layers, "approver": _approver}
    talk = _TerminalChat(flow, options, console or Console(), keyboard)
    with contextlib.ExitStack() as stack:
        async with open_nursery() as nursery:
            if threading.current_thread() is threading.main_thread():  # no other gets signals
                signals = stack.enter_context(trio.open_signal_receiver(signal.SIGINT))
                nursery.start_soon(talk.stop_on, signals)
            await talk.run()
            nursery.cancel_scope.cancel()
    return talk.continuation


def _with_prices(layers: tuple[Middleware, ...]) -> tuple[Middleware, ...]:
    if any(type(layer).price is not Middleware.price for layer in layers):
        return layers
    if importlib.util.find_spec("genai_prices") is None:
        return layers
    from trio_agents.middleware import Prices

    return (Prices(), *layers)


@attrs.define
class _Consent:
    """A call that waits for the user. It reaches the reader as an event, so in its turn."""

    call: PendingCall
    answer: bool | str = False
    answered: trio.Event = attrs.Factory(trio.Event)
    scope: trio.CancelScope = attrs.Factory(trio.CancelScope)


async def _approver(call: PendingCall) -> bool | str:
    question = _Consent(call)
    ctx = Context.current()
    assert ctx is not None
    try:
        await ctx.emit(question)
        await question.answered.wait()
    finally:
        question.scope.cancel()  # the call may have lost a race, or timed out
    return question.answer


@attrs.define
class _TerminalChat:
    _flow: Stage[str, Any]
    _options: dict[str, Any]
    _console: Console
    _keyboard: Terminal | Pipe
    continuation: Continuation | None = None
    _total: Usage = NO_USAGE
    _scope: trio.CancelScope = attrs.Factory(trio.CancelScope)

    async def stop_on(self, signals: AsyncIterator[int]) -> None:
        async for _ in signals:
            self._scope.cancel()

    async def run(self) -> None:
        if isinstance(self._keyboard, Terminal):
            Transcript(self._console).note("Ctrl-C stops a reply, and Ctrl-D leaves.")
        while True:
            try:
                line = await self._next_message()
            except EOFError:
                return
            except UnicodeDecodeError as error:
                complaint = f"error: A line is not {error.encoding} text, and was not sent."
                Transcript(self._console).note(f"{complaint} Convert the input first.", "red")
                continue
            if line.strip():
                await self._turn(line)

    async def _next_message(self) -> str:
        self._scope = trio.CancelScope()
        with self._scope, contextlib.suppress(KeyboardInterrupt):
            return await self._keyboard.read("> ")
        if isinstance(self._keyboard, Pipe):  # there is no turn to stop, and no Ctrl-D to press
            raise KeyboardInterrupt
        return ""

    async def _turn(self, line: str) -> None:
        transcript = Transcript(self._console)
        session = self._session(line, self.continuation)
        failure: Exception | None = None
        self._scope = trio.CancelScope()
        try:
            with self._scope:
                await self._read(session, transcript)
                while isinstance(pause := session.ending, Paused) and pause.snapshot.pending:
                    resumed = self._session(await self._answered(pause.snapshot, transcript))
                    paused, session = session, resumed
                    try:
                        await self._read(session, transcript)
                    except InvalidDecision as error:
                        # The rest of its message is for a programmer.
                        transcript.note(str(error).partition(". Answer the")[0], "red")
                        session = paused
        except (errors.AgentError, errors.ToolError, trio.TooSlowError) as error:
            failure = error
        finally:
            transcript.close()
        # A message that does not fit would fail every later turn too.
        if not isinstance(failure, errors.ContextOverflow):
            self.continuation = session.continuation or self.continuation
        if isinstance(failure, errors.Blocked):
            transcript.note(f"Blocked: {failure.reason}", "yellow")
        elif failure is not None:
            words = " ".join(str(failure).split()) or type(failure).__name__
            transcript.note(f"error: {words}", "red")
        elif self._scope.cancelled_caught:
            self._console.control(Control.move_to_column(0))  # over the terminal's own "^C"
            transcript.note("Stopped.", "yellow")
        self._total += session.usage  # a resumed run's includes what it spent before
        if figures := spent(session.usage):
            transcript.note(f"{', '.join(figures)} (in all: {', '.join(spent(self._total))})")

    def _session(self, input: Any, continuation: Continuation | None = None) -> Session[Any]:
        # Partial, for `OutputRejected`.
        return self._flow.session(input, continuation=continuation, partial=True, **self._options)

    async def _read(self, session: Session[Any], transcript: Transcript) -> None:
        async with session:
            async for event in session:
                if isinstance(event, Progress) and isinstance(question := event.value, _Consent):
                    with question.scope:
                        question.answer = await self._yes_or_no(question.call, transcript)
                        question.answered.set()
                else:
                    transcript.update(event)

    async def _yes_or_no(self, call: PendingCall, transcript: Transcript) -> bool | str:
        await trio.lowlevel.checkpoint_if_cancelled()
        if call.is_question:
            words = await self._ask(call.arguments["question"], "[y, N] ", transcript)
        else:  # never cut short: the user answers for all of it
            need = f"Approval is needed for {call_text(call.name, call.arguments)}"
            words = await self._ask(need, "Allow it? [y, N, or a reason] ", transcript)
        return _VERDICTS.get(words.lower(), words)

    async def _answered(self, snapshot: Snapshot, transcript: Transcript) -> Snapshot:
        """With one answer only, so that one which does not fit has let nothing else happen."""
        call = snapshot.pending[0]
        if not call.is_question:  # an approver inside the flow has left it open
            answer = await self._yes_or_no(call, transcript)
            if answer is True:
                return snapshot.approve(call.id)
            return snapshot.deny(call.id, answer or "")
        question, schema = call.arguments["question"], call.arguments["schema"]
        if schema != {"type": "string"}:
            question += f" {jsontext.dumps(schema.get('enum', schema)).decode()}"
        if not (words := await self._ask(question, "? ", transcript)):
            return snapshot.deny(call.id)
        if all(option.get("type") != "string" for option in schema.get("anyOf", [schema])):
            with contextlib.suppress(ValueError):
                return snapshot.answer(call.id, jsontext.loads(words))
        return snapshot.answer(call.id, words)

    async def _ask(self, question: str, prompt: str, transcript: Transcript) -> str:
        """The user's answer, which is empty if there is none to be had."""
        transcript.note(question, "yellow")
        try:
            return (await self._keyboard.read(prompt, is_answer=True)).strip()
        except KeyboardInterrupt:
            self._scope.cancel()
            await trio.lowlevel.checkpoint()
        except (EOFError, UnicodeDecodeError):
            pass
        return ""
