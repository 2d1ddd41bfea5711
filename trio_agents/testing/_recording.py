"""Recording what models and CLIs reply, and replaying it.

Both are a middleware that goes directly around every model, in each run that starts in the block.
So all that is above a model runs for real: tools, approvals, retries, budgets, other middleware.
A CLI calls tools and asks for approval in the middle of a request, so those steps are among its
pieces. A replay takes them again, and compares what comes back, as no later request would show it.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Literal

import attrs
import trio
import trio.testing

from trio_agents import CompositionError, Context, Middleware, ProviderError, ToolCall
from trio_agents._agent.live_calls import WITNESS, LiveCalls, Step, decide
from trio_agents._agent.model_call import with_call_ids
from trio_agents._nursery import open_nursery
from trio_agents._services.route import Route
from trio_agents._values.requests import CaughtCall, Delta, Emit, Reply, Request, Respond
from trio_agents.testing import _exchanges as exchanges
from trio_agents.testing._exchanges import Exchange, Transcriber
from trio_agents.testing._hiding import secrets_of, telling_its_keys
from trio_agents.testing._matching import Unused, changes
from trio_agents.testing._scripted import override

LONGEST_WAIT = 600
"""How many seconds a request that was cancelled in the recording waits to be cancelled again."""

_INNERMOST: ContextVar[Middleware | None] = ContextVar("recording", default=None)
_AGAIN = 'If the change is meant, delete the file or use mode="record", and run it again.'


@contextlib.contextmanager
def recording(
    path: str | os.PathLike[str], mode: Literal["auto", "record", "replay"] = "auto"
) -> Iterator[None]:
    """In this block, record what models and coding CLIs reply, or replay it.

    A replay needs no network and no key. A request that the file does not have is never sent: it
    ends the run with an `AssertionError` that shows how it differs. Tools run for real.

    The file is replaced, in one step, when the block ends. If the block raises or is cancelled,
    nothing is written. It holds for the current task and those that it starts.

    A server's address, the ids of calls, and a CLI's folder and options are not matched. Each
    recorded reply is given once, with no delay, and those that nobody asks for are ignored. Equal
    requests get the replies of their own places in the flow; only those that your own tasks make at
    once, of one agent, may trade replies. A request that was cancelled while recording waits until
    it is cancelled again, and fails after 600 seconds.

    :param mode: ``"auto"`` replays if the file exists, and otherwise records. It does not keep a
        run that met an outage or lacked a key, which it would then replay for ever.
    :raises CompositionError: If the file that is to be replayed is missing or damaged.
    """
    if mode not in ("auto", "record", "replay"):
        raise CompositionError(f'mode= is "auto", "record" or "replay"; got {mode!r:.80}.')
    file = Path(path).resolve()
    if mode == "replay" or (mode == "auto" and file.exists()):
        # The override keeps out what is not a request, such as `embed`.
        with _everywhere(_Player(file, _load(file))), override():
            yield
    else:
        file.parent.mkdir(parents=True, exist_ok=True)  # fail now, before anything is paid for
        recorder = _Recorder()
        with _everywhere(recorder):
            yield
        if mode == "auto" and recorder.outages:
            warnings.warn(
                f"{file} was not written, since a request of {recorder.outages.popitem()[1]!r} met "
                'an outage or had no valid key. To record that failure, use mode="record" once.',
                stacklevel=3,
            )
        else:
            _save(file, exchanges.write(recorder.exchanges, list(recorder.secrets)))


@contextlib.contextmanager
def _everywhere(layer: Middleware) -> Iterator[None]:
    token = _INNERMOST.set(layer)
    try:
        with layer.applied():
            yield
    finally:
        _INNERMOST.reset(token)


def _load(file: Path) -> Unused:
    try:
        return Unused(exchanges.read(file.read_bytes()))
    except FileNotFoundError:
        raise CompositionError(
            f'There is no recording at {file}. Make it with mode="auto" or mode="record".'
        ) from None
    except Exception as error:
        raise CompositionError(
            f"{file} cannot be read as a recording ({type(error).__name__}: {error!s:.300}). "
            'Restore it, or make it again with mode="record".'
        ) from None


def _save(file: Path, content: bytes) -> None:
    with tempfile.TemporaryDirectory(dir=file.parent, prefix=".recording-") as folder:
        draft = Path(folder, file.name)
        draft.write_bytes(content)
        draft.replace(file)


class _Tape(Middleware):
    def route(self, route: object) -> Route:
        return attrs.evolve(Route.of(route), is_recorded=True)


class _Recorder(_Tape):
    def __init__(self) -> None:
        self.exchanges: list[Exchange] = []
        self.secrets: set[str] = set()
        """They are hidden when the file is written, as one may be quoted before it is used."""
        self.outages: dict[tuple[str, ...], str] = {}
        """The requests that no retry has got through, and their agents."""
        self._transcriber = Transcriber()

    async def respond(self, ctx: Context, request: Request, emit: Emit, proceed: Respond) -> Reply:
        if _INNERMOST.get() is not self:
            return await proceed(request, emit)
        self.secrets.update(secrets_of(request.model))
        model = telling_its_keys(request.model, self.secrets.update)
        request = attrs.evolve(request, model=model)
        exchange = self._transcriber.exchange(ctx.stage.name, "/".join(ctx.path), request)
        exchange.ending = {"cancelled": True}
        self.exchanges.append(exchange)

        async def note(piece: Delta) -> None:
            exchange.pieces.append(exchanges.piece_data(piece))
            await emit(piece)

        token = WITNESS.set(lambda *step: exchange.pieces.append(exchanges.step_data(*step)))
        try:
            # The ids of calls are in paths, so a replay must not make up others.
            reply = with_call_ids(await proceed(request, note))
        except Exception as error:
            exchange.ending = exchanges.ending_data(error, request.model)
            if _is_outage(error):
                self.outages[exchange.parts] = exchange.agent
            raise
        finally:
            WITNESS.reset(token)
        exchange.ending = exchanges.ending_data(reply, request.model)
        if self.outages:
            self.outages.pop(exchange.parts, None)
        return reply


def _is_outage(error: Exception) -> bool:
    """Whether it tells of the day or of the account, and not of what was asked."""
    if not isinstance(error, ProviderError) or isinstance(error, CaughtCall):
        return False
    return error.retryable or not error.was_sent or error.status in (401, 402, 403, 429)


class _Player(_Tape):
    def __init__(self, file: Path, unused: Unused) -> None:
        self._file = file
        self._unused = unused
        self._transcriber = Transcriber()

    async def respond(self, ctx: Context, request: Request, emit: Emit, proceed: Respond) -> Reply:
        if _INNERMOST.get() is not self:
            return await proceed(request, emit)
        asked = self._transcriber.exchange(ctx.stage.name, "/".join(ctx.path), request)
        await trio.lowlevel.checkpoint()
        exchange = self._unused.take(asked, request.model)
        if exchange is None:
            # A racer may get further than it did when the winner was slow. Let the winner end it.
            await _let_others_run()
            # The whole run ends, so that no `retry`, `catch` or race can hide this from the test.
            await ctx.abort(AssertionError(self._mismatch(asked)))
        ending = exchanges.read_ending(exchange.ending)
        with LiveCalls([spec.name for spec in request.tools]) as calls:
            async with open_nursery() as nursery:
                steps = _Steps(self._file, ctx, request, calls, nursery)
                for piece in map(exchanges.read_piece, exchange.pieces):
                    await (steps.take(*piece) if isinstance(piece, tuple) else emit(piece))
                    await trio.lowlevel.checkpoint()
                if ending is None:
                    await trio.sleep(LONGEST_WAIT)
                elif nursery.child_tasks:  # the CLI did not wait for these
                    await _let_others_run()
                nursery.cancel_scope.cancel()
        if isinstance(ending, Reply):
            return exchanges.as_from(request.model, ending)
        if ending is not None:
            raise ending
        await ctx.abort(
            AssertionError(
                f"This request of {asked.agent!r} was cancelled when {self._file} was "
                f"recorded, so it has no reply, and now nothing has cancelled it. {_AGAIN}"
            )
        )

    def _mismatch(self, asked: Exchange) -> str:
        if self._unused.had(asked):
            return f"{asked.agent!r} made a request more often than {self._file} has it. {_AGAIN}"
        return (
            f"A request of {asked.agent!r} is not in {self._file}, and was not sent. "
            f"The nearest differs in:\n{self._unused.nearest(asked)}\n{_AGAIN}"
        )


@attrs.define(eq=False, repr=False)
class _Steps:
    """A CLI's calls and questions in one replayed request. They overlap as they did."""

    _file: Path
    _ctx: Context
    _request: Request
    _calls: LiveCalls
    _nursery: trio.Nursery
    _open: dict[str, tuple[trio.CancelScope, trio.Event]] = attrs.Factory(dict)
    _outcomes: dict[str, object] = attrs.Factory(dict)

    async def take(self, step: Step, call: ToolCall, recorded: object) -> None:
        if step in ("called", "asked"):
            self._open[call.id] = trio.CancelScope(), trio.Event()
            self._nursery.start_soon(self._run, step, call, *self._open[call.id])
            return
        withdrawn, ended = self._open.pop(call.id)
        if step == "withdrawn":  # so the CLI never saw its result
            await _let_others_run()
            withdrawn.cancel()
        await ended.wait()
        now = exchanges.outcome_data(self._outcomes.pop(call.id))
        if step == "ended" and (lines := changes(recorded, now, self._request.model)):
            what = f"{self._ctx.stage.name!r} got another answer to its call of {call.name!r}"
            lines = [f"{what} than {self._file} has. It differs in:", *lines, _AGAIN]
            await self._ctx.abort(AssertionError("\n".join(lines)))

    async def _run(
        self, step: Step, call: ToolCall, withdrawn: trio.CancelScope, ended: trio.Event
    ) -> None:
        work = decide(call) if step == "asked" else self._calls.run(call, withdrawn)
        self._outcomes[call.id] = await work
        ended.set()


async def _let_others_run() -> None:
    with trio.move_on_after(1):
        await trio.testing.wait_all_tasks_blocked()
