"""Performing tasks: a store's serving block, whose runs keep only what their callers may see.

The answer is one artifact. While the flow runs, it holds the text that the answering agent is
writing. When the run ends it is replaced by the output, unless it is that already.
"""

from __future__ import annotations

import contextlib
import contextvars
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

import attrs
import trio

from trio_agents import Context, Middleware, RunOptions, RunPaused, Stage
from trio_agents._convert.jsonable import jsonable
from trio_agents._convert.jsontext import well_formed
from trio_agents._format import events
from trio_agents._nursery import open_nursery
from trio_agents._services.tasks import MUST_WAIT
from trio_agents._values import checks
from trio_agents._values.approvals import InvalidDecision, PendingCall
from trio_agents._values.errors import Blocked, CompositionError, ToolError
from trio_agents._values.messages import AssistantMessage
from trio_agents._values.usage import NO_USAGE
from trio_agents.a2a import _tasks
from trio_agents.a2a import _wire as wire
from trio_agents.a2a._input import HOW_TO_ANSWER, input_of, schema_of_answer
from trio_agents.a2a._parts import JSON_TYPE, marked, size_of, to_parts
from trio_agents.a2a._tasks import LOG, Service
from trio_agents.a2a._wire import LastWord, Part
from trio_agents.store import DatabaseFault, LeaseLost, Stopped, Store
from trio_agents.store._bound import binding_of
from trio_agents.store._log import Log, is_step
from trio_agents.store._queue import Claim
from trio_agents.store._tables import RUNS
from trio_agents.store._worker import EdgeRun, ServedRun, Worker

DRAIN_SECONDS = 20
_QUEUE = "a2a"


@contextlib.asynccontextmanager
async def working(
    flow: Stage[Any, Any],
    options: RunOptions,
    store: Store | None,
    approvals: bool,
    identify: Callable[[Any], object] | None,
) -> AsyncIterator[Service]:
    checks.instance("serve(store=)", store, Store | None, 'a Store("tasks.db")')
    # In memory there is nobody to take over, so a lease need not run out while the loop is blocked.
    bound = (store or Store(":memory:", lease=_tasks.KEEP_SECONDS)).bind(flow, "")
    binding = attrs.evolve(binding_of(bound).with_defaults(**options), queue=_QUEUE)
    if store is None:  # there is no disk to wait for, and a thread would wait for the GIL
        binding.database.uses_threads = False
    service = Service(binding, approvals, identify, is_private=store is None)
    async with contextlib.AsyncExitStack() as stack:
        if service.is_private:
            stack.push_async_callback(service.cancel_what_is_left)
        # The server may itself have been started inside a stage, whose run these must not join.
        with Context.outside():
            await stack.enter_async_context(_TaskWorker(service).open())
        async with open_nursery() as nursery:
            nursery.start_soon(_keep_sweeping, service)
            try:
                yield service
            finally:
                service.is_closed = True
                nursery.cancel_scope.cancel()


async def _keep_sweeping(service: Service) -> None:
    while True:
        try:
            await service.sweep()
        except DatabaseFault as fault:
            LOG.error("%s", fault)
        await trio.sleep(_tasks.SWEEP_SECONDS)


class _TaskWorker(Worker):
    def __init__(self, service: Service) -> None:
        binding, drain = service.binding, 0 if service.is_private else DRAIN_SECONDS
        terms: dict[str, Any] = {"limit": _tasks.MAX_WORKING, "drain": drain, "queue": _QUEUE}
        super().__init__(binding.database, [binding.flow], [], binding.defaults, **terms)
        self._service = service

    def start(self, claims: Sequence[Claim]) -> None:
        for claim in claims:
            variables = self._service.variables.pop(claim.run_id, contextvars.copy_context())
            variables.run(MUST_WAIT.set, True)
            variables.run(super().start, [claim])

    def make_run(self, flow: object, claim: Claim) -> ServedRun:
        return _TaskRun(self._service, claim)


class _TaskRun(EdgeRun):
    def __init__(self, service: Service, claim: Claim) -> None:
        binding = service.binding
        self._service = service
        self._bounds = _Bounds()
        layers = [self._bounds, *binding.defaults.middleware]
        options = attrs.evolve(binding.defaults, middleware=layers)
        super().__init__(binding.database, binding.flow, claim, options)
        self.saves_steps = not service.is_private
        self.log = TaskLog(claim, self._bounds, self.flow.gives in (str, Any))

    async def serve(self) -> None:
        """`_Bounds` cannot let go of the jobs of a run that is aborted, or fails to resume."""
        await super().serve()
        # After these, another process takes the run, or whoever stopped it sees to its jobs.
        spares = DatabaseFault | LeaseLost | Stopped
        if isinstance(self.ending, events.Failed) and not isinstance(self.ending.error, spares):
            await self.abandon_jobs()

    def input_from(self, submitted: Any) -> object:
        return input_of(wire.read(json.loads(submitted), list[Part]), self.flow.accepts)

    async def follow(self, last: int) -> bool:
        """Cancel the task that waits, and any job for which the key would refuse this one.

        The last turn is dropped if the model could not take its input, which would fail every later
        turn too. So is a failed attempt at this very message, or the model would see it twice.
        """
        go_on = f"""UPDATE {RUNS.name} SET state = 'passed', ended = NOW
            WHERE key_id = :id AND state = 'paused'"""
        is_void = f"""SELECT 1 FROM {RUNS.name} AS r JOIN {RUNS.name} AS own USING (key_id)
            WHERE key_id = :id AND r.number = :last AND own.number = :own AND (r.state = 'unfit'
                OR r.mark = own.mark AND r.state NOT IN ('idle', 'passed'))"""
        to = self._service.under(self.claim.key).address
        await self._service.query(go_on, id=to.id)
        to.ring()
        await self.abandon_jobs()
        return not await self._service.query(is_void, id=to.id, last=last, own=self.claim.number)

    def outcome(self, state: str, last: Any) -> tuple[str, events.Completed | None]:
        match getattr(last, "error", None):
            case _ if state == "idle":
                ending = self._bounds.ending
            case RunPaused() as pause if state == "paused":
                ending = self._question(pause.snapshot.pending)
            case InvalidDecision(call=PendingCall() as call) if state == "paused":
                ending = self._question([call])
            case _ if state != "failed":
                return state, None
            case Blocked() as blocked:
                state, ending = "rejected", _saying(blocked.reason)
            case ToolError() as error:  # whose words are meant for the other side
                ending = _saying(str(error))
            case error:
                state = "unfit" if isinstance(error, CompositionError) else state
                ending = _saying(f"The details are in the server's log, under {self.claim.run_id}.")
        text = wire.write(ending).decode()
        self._service.room -= _tasks.share(0, len(text))
        return state, events.Completed("", (), text, NO_USAGE)

    def report(self, error: Exception) -> None:
        if not isinstance(error, Blocked | ToolError):
            LOG.error("The task %s failed", self.claim.run_id, exc_info=error)

    def _question(self, pending: Sequence[PendingCall]) -> LastWord:
        parts = [Part("This task waits for an approval, which its caller may not give.")]
        if self._service.approvals:
            calls = [
                {"id": call.id, "name": call.name, "arguments": jsonable(call.arguments)}
                for call in pending
            ]
            names = ", ".join(call.name for call in pending)
            words = f'This task waits for approval of: {names}. Answer "approve" or "deny".\n'
            if any(map(schema_of_answer, pending)):
                words = f"This task waits for an answer. {HOW_TO_ANSWER}\n"
            parts = [Part(words), Part(data={"pending": calls}, media_type=JSON_TYPE)]
        message = wire.say(parts)
        message.metadata = {wire.PAUSED: True}
        return LastWord(message)


def _saying(text: str) -> LastWord:
    return LastWord(wire.say([Part(well_formed(text))]))


class _Bounds(Middleware):
    """Around the whole flow. It takes the output, so the store never has to convert that."""

    def __init__(self) -> None:
        self.ending = LastWord()
        self._sent = 0
        self._scope = trio.CancelScope()

    async def stage(
        self, ctx: Context, input: object, proceed: Callable[[object], Awaitable[object]]
    ) -> object:
        if len(ctx.path) > 1:
            return await proceed(input)
        try:
            await self._perform(input, proceed)
        except Exception:
            # Nobody will resume it. A key that still owned a job would refuse the next task.
            for id in list(ctx.jobs.records):
                ctx.jobs.drop(id)
            raise
        return None

    async def _perform(self, input: object, proceed: Callable[[object], Awaitable[object]]) -> None:
        with trio.move_on_after(_tasks.RUN_SECONDS) as self._scope:
            output = await proceed(input)
            if isinstance(output, AssistantMessage):
                self.ending = LastWord(wire.say(parts := to_parts(marked(output.text))))
            else:
                self.ending = LastWord(answer=(parts := to_parts(marked(output))))
            if self.allows(parts):
                return
        if self._sent > _tasks.MAX_OUTPUT:
            raise ToolError(f"Its output was more than {_tasks.MAX_OUTPUT:,} bytes.")
        raise ToolError(f"It was not done within {_tasks.RUN_SECONDS:g} s.")

    def allows(self, parts: list[Part]) -> bool:
        """Count ``parts`` as sent. If they are too much, the run is cancelled, and then fails."""
        self._sent += size_of(parts)
        if self._sent > _tasks.MAX_OUTPUT:
            self._scope.cancel()
        return self._sent <= _tasks.MAX_OUTPUT


class TaskLog(Log):
    """The start of the flow, and a `Progress` for each piece of the answer and each status message.

    So nothing private is in it, and it is as bounded as what is sent. `TaskView.take` reads it.
    """

    def __init__(self, claim: Claim, bounds: _Bounds, gives_text: bool) -> None:
        super().__init__(claim.number, claim.attempt, {})
        self._bounds = bounds
        self._gives_text = gives_text
        self._inner: set[tuple[str, ...]] = set()
        """The paths of the open stages whose output is not the flow's. Their text is not sent."""
        self._speaker: tuple[str, ...] | None = None
        """The path of the agent whose reply is being streamed, for as long as that goes on."""

    def put(self, event: events.Event) -> bool:
        self.has_progressed |= is_step(event)
        match event:
            case events.Completed() | events.Failed() | events.Paused():
                return super().put(event)
            case events.StageStarted(path=[_]):
                return super().put(event)
            case events.StageStarted(is_inner=True):
                self._inner.add(event.path)
            case events.StageFinished() if event.path in self._inner:
                self._inner.remove(event.path)
            case events.RequestStarted() | events.StageFinished() if event.path == self._speaker:
                self._speaker = None
            case events.Token() if self._gives_text and event.path not in self._inner:
                if self._speaker in (None, event.path):  # or else it is another racer's
                    text, appends = well_formed(event.text), self._speaker is not None
                    self._speaker = event.path
                    return self._send([Part(text)], [text, appends])
            case events.Progress(value=value):
                with contextlib.suppress(TypeError):  # it is for a reader in this process
                    parts = to_parts(marked(value))
                    return self._send(parts, wire.write(wire.say(parts)).decode())
        return False

    def _send(self, parts: list[Part], value: object) -> bool:
        """Like `put`, it says whether the sender should let other tasks run."""
        return not self._bounds.allows(parts) or super().put(events.Progress("", ("task",), value))
