"""Users, and their ways to run a flow.

A user has a few tasks, and sees each through: decides its calls, and sets it going again after a
mishap; or loses patience, and goes on to the next. Each *attempt* is made in some process, and ends
with an outcome: completed, paused, failed, cut, crashed, busy, refused, late or overtaken.
"""

import contextlib
import functools
import json
from collections import Counter

import trio

from tests.simulation import checks, flows
from tests.simulation.machines import LEASE
from tests.simulation.world import ANNOUNCED, RUDE, Note, sight_of, subject_of
from trio_agents import (
    Completed,
    Continuation,
    Failed,
    Paused,
    RequestStarted,
    Snapshot,
    ToolStarted,
    Usage,
)
from trio_agents._format.snapshot import contents_of
from trio_agents._values import callbacks
from trio_agents.store import Busy, DatabaseFault, LeaseLost
from trio_agents.web._page_tool import is_the_pages

OUTCOMES = {Completed: "completed", Paused: "paused", Failed: "failed", type(None): "cut"}
_ANNOUNCEMENTS = {RequestStarted: "request", ToolStarted: "tool"}
_MOST_ATTEMPTS = 60


class User:
    """A subclass has ``say``, ``go_on``, ``decide``, ``transcript`` and ``usage``."""

    may_move_on = True

    def __init__(self, scenario, name):
        self.scenario, self.name = scenario, name
        self.world, self.mishaps = scenario.world, scenario.mishaps
        self.random = scenario.world.random
        self.converses = flows.holds_conversation(scenario.design)
        self.outcome = None
        self._lurking = []

    async def visit(self, efforts):
        for turns in efforts:
            is_rude = self.scenario.is_guarded and self.mishaps.strikes(self.name, "rude message")
            await self.see_through(self.world.new_task(self.name, turns, is_rude))

    async def see_through(self, task, is_patient=False):
        self.world.log(self.name, f"says {task.text}")
        await self.say(task)
        failures = 0
        for _ in range(_MOST_ATTEMPTS):
            if self.outcome in ("completed", "overtaken"):
                return
            if task.is_rude and self.may_move_on:  # if it was blocked, there is nothing to resume
                return
            if self.outcome == "paused" and (is_patient or self.random.random() < 0.85):
                await self.decide(task)
            failures += self.outcome == "failed"
            is_bored = not is_patient and self.random.random() < 0.25
            if self.may_move_on and (is_bored or failures > 1):
                return
            await self.go_on(task)
        self.world.expect(False, f"{task.name} never ends")

    async def attempt(self, work):
        """Await ``work(process, nursery)``, which gives an outcome, while mishaps lie in wait."""
        process, outcome = self.scenario.some_process(), "cut"
        async with trio.open_nursery() as nursery:
            self.scenario.endanger(process, nursery)
            with process.running():
                try:
                    outcome = await work(process, nursery)
                except Busy:
                    outcome = "busy"
                except Exception as error:
                    outcome = "failed"
                    process.report(error)
            nursery.cancel_scope.cancel()
        if not process.is_alive:
            outcome = "crashed"
        self.world.log(self.name, f"is {outcome} at {process.name}")
        if outcome == "busy" or not process.has_database:
            await trio.sleep(LEASE / 2)
        return outcome

    def lurk(self, nursery, kind, action):
        """Perhaps call ``action`` at some moment, from a task of its own."""

        async def strike():
            with waiting:
                await self.world.at_some_moment()
            if not waiting.cancel_called:
                self.mishaps.happen(self.name, kind)
                # A failure to reach the database is the user's to try again, or not.
                with contextlib.suppress(DatabaseFault):
                    await callbacks.call(action)

        if self.mishaps.is_due(kind):
            self._lurking.append((nursery, waiting := trio.CancelScope()))
            nursery.start_soon(strike)

    @contextlib.asynccontextmanager
    async def among_others(self):
        """A nursery that waits for the mishaps which have struck, and for no others."""
        async with trio.open_nursery() as others:
            yield others
            for nursery, waiting in self._lurking:
                if nursery is others:
                    waiting.cancel()

    def new_note(self, task):
        is_rude = self.scenario.is_guarded and self.mishaps.strikes(self.name, "rude message")
        return f"Note on {task.name}, line {len(self.world.history)}" + f" {RUDE}" * is_rude

    async def read(self, session, task, process):
        """Read a session to its end, unless a mishap comes first. Gives the outcome."""
        events, notes = [], len(task.notes)
        token = ANNOUNCED.set(announced := Counter())
        try:
            with trio.CancelScope() as scope, _absorbing_the_ending(session):
                async with session, trio.open_nursery() as nursery:
                    self._meddle(nursery, session, task, process, scope)
                    async for event in session:
                        events.append(event)
                        if isinstance(event, Completed | Paused | Failed):
                            break
                        if self.scenario.reader_delay:
                            await trio.sleep(self.scenario.reader_delay)
                        if type(event) in _ANNOUNCEMENTS:
                            announced[_ANNOUNCEMENTS[type(event)], event.path] += 1
                    nursery.cancel_scope.cancel()
        except* LeaseLost:
            # A message came as the run ended, and somebody had taken the key before it was stored.
            has_cause = self.mishaps.happened & {"rival", "long outage", "second tab"}
            self.world.expect(has_cause, "a lease was lost to nobody")
            task.notes[notes:] = [Note(note.text) for note in task.notes[notes:]]
        finally:
            ANNOUNCED.reset(token)
        ending = session.ending
        if process.is_alive:
            if events and events[-1] is ending:
                checks.events_are_nested(self.world, events)
            self.take_note_of(ending, task, process)
        return OUTCOMES[type(ending)]

    def take_note_of(self, ending, task, process):
        if isinstance(ending, Failed):
            process.report(ending.error)
        elif isinstance(ending, Completed):
            checks.output_is_right(self.scenario, task, ending.output)

    def _meddle(self, nursery, session, task, process, scope):
        def send(interrupt):
            text = self.new_note(task)
            with contextlib.suppress(trio.ClosedResourceError):
                session.send(text, interrupt=interrupt)
                task.notes.append(Note(text, process))
                self.world.log(self.name, f"sends {text!r}")

        async def pause_for_deploy():
            await process.is_leaving.wait()
            session.pause()

        nursery.start_soon(pause_for_deploy)
        self.lurk(nursery, "cancel", scope.cancel)
        self.lurk(nursery, "pause", session.pause)
        if self.converses:
            self.lurk(nursery, "message", functools.partial(send, False))
            self.lurk(nursery, "interruption", functools.partial(send, True))

    def some_of(self, pending):
        """Those that the user decides now, with the verdicts."""
        some = pending[: self.random.choice([1, len(pending), len(pending)])]
        return [(call, self.world.verdict(call.arguments)) for call in some]


@contextlib.contextmanager
def _absorbing_the_ending(session):
    """A block raises the failure or the pause that its reader has not come to."""
    try:
        yield
    except Exception as error:
        ending = session.ending
        is_pause = (
            isinstance(ending, Paused) and getattr(error, "snapshot", None) is ending.snapshot
        )
        if not is_pause and error is not getattr(ending, "error", None):
            raise


def _decided(holder, call, is_approved):
    """``holder`` is a snapshot or a key. Whoever decides a page's tool stands in for the page."""
    if is_approved and is_the_pages(call):
        [field] = call.arguments["schema"]["required"]
        return holder.answer(call.id, {field: sight_of(call.arguments["question"])})
    return holder.approve(call.id) if is_approved else holder.deny(call.id)


def through_json(value):
    return type(value).from_jsonable(json.loads(json.dumps(value.to_jsonable())))


class SessionUser(User):
    """Has no store, and keeps continuations and snapshots by hand."""

    def __init__(self, scenario, name):
        super().__init__(scenario, name)
        self._before = self._after = Continuation()
        self._snapshot: Snapshot | None = None
        self._usage = {}

    async def say(self, task):
        self._before, self._snapshot = through_json(self._after), None
        await self.go_on(task)

    async def go_on(self, task):
        self.outcome = await self.attempt(lambda process, _: self._run(task, process))
        self.world.expect_nothing_running(self.name, "after the block")
        # A crash takes the continuation with it, and leaves only the last checkpoint.
        self.may_move_on = self.outcome != "crashed"

    async def _run(self, task, process):
        async def save(snapshot):
            self.world.step()
            if process.is_alive:
                self._snapshot = snapshot

        options = self.scenario.options(process) | {"owner": self.name, "on_checkpoint": save}
        if self._snapshot is None and self.converses:
            options["continuation"] = self._before
        input = through_json(self._snapshot) if self._snapshot else task.text
        session = process.flow.session(input, approver=self.scenario.approver, **options)
        outcome = await self.read(session, task, process)
        if process.is_alive:
            self._usage[task] = session.usage
            self._after = session.continuation or self._before
            self.world.expect(through_json(self._after) == self._after, "JSON changed a history")
            if outcome == "paused":
                self._snapshot = session.ending.snapshot
        return outcome

    async def decide(self, task):
        for call, is_approved in self.some_of(self._snapshot.pending):
            self._snapshot = _decided(self._snapshot, call, is_approved)

    async def transcript(self):
        return [*self._after.messages, *self._after.unheard]

    async def usage(self):
        return sum(self._usage.values(), Usage())


class StoreUser(User):
    """Has a key in a store, and runs it in whichever process the request comes to."""

    def bound(self, process):
        return process.store.bind(process.flow, f"key of {self.name}", owner=self.name)

    async def say(self, task):
        await self.go_on(task)

    async def go_on(self, task):
        task.is_stopped = False
        async with self.among_others() as others:
            self.lurk(others, "rival", self._resume_elsewhere)
            self.lurk(others, "stop", lambda: self.stop(task))
            self.outcome = await self.attempt(lambda process, _: self._run(task, process))
        if not self.scenario.is_served:
            self.world.expect_nothing_running(self.name, "after the block")

    async def _run(self, task, process):
        bound, input, options = self.bound(process), task.text, self.run_options(process)
        snapshot = await bound.snapshot()
        # To a flow of another shape, the same input would be a new message.
        is_reshaped = self.scenario.reshapes and "deploy" in self.mishaps.happened
        if task.began and (snapshot is None or self.random.random() < 0.5 or is_reshaped):
            input = None  # or else it is a program that is simply started again
        elif snapshot is None and await self._has_answered(bound, task):
            return "completed"
        elif snapshot and not self.converses and contents_of(snapshot).input != input:
            self.mishaps.happen(self.name, "restart")
            options["restart"] = True
        session = bound.session(input, **options)
        outcome = await self.read(session, task, process)
        if outcome == "paused" and not self.mishaps.happened & {"rival", "stop"}:
            checks.store_has_the_snapshot(
                self.world, await bound.snapshot(), session.ending.snapshot
            )
        return outcome

    async def _has_answered(self, bound, task):
        """A ``catch`` may have ended the run before any effect, and a crash have hidden that."""
        status = self.outcome not in (None, "completed") and await bound.status()
        is_idle = status and status.state == "idle"
        return is_idle and (await bound.run()).output.startswith(f"{task.name}:")

    def run_options(self, process):
        return self.scenario.options(process) | {"approver": self.scenario.approver}

    async def _resume_elsewhere(self):
        """As a sweeper of unfinished runs does."""

        async def resume(process, nursery):
            if await self.bound(process).snapshot() is None:
                return "refused"
            async with self.bound(process).session(**self.run_options(process)) as session:
                async for event in session:
                    if isinstance(event, Failed):
                        break
            return OUTCOMES[type(session.ending)]

        await self.attempt(resume)

    async def stop(self, task):
        async def stop(process, nursery):
            # A run that starts after the stop, or that somebody asks for again, may well go on.
            is_running = any(effect.task is task for effect in self.world.running)
            is_final = is_running and not self.is_resumed_by_others
            await self.stop_in(process)
            if is_final and process.is_alive:
                task.is_stopped = True
                self.world.expect_nothing_running(self.name, "after stop()")
            return "done stopping"

        await self.attempt(stop)

    async def stop_in(self, process):
        await self.bound(process).stop()

    @property
    def is_resumed_by_others(self):
        return "rival" in self.mishaps.allowed

    async def decide(self, task):
        async def decide(process, nursery):
            bound = self.bound(process)
            for call, is_approved in self.some_of(await bound.pending()):
                await _decided(bound, call, is_approved)
                self.note_decision(call, is_approved)
                decided.append(call)
            return "done deciding"

        decided = []
        await self.attempt(decide)
        return bool(decided)

    def note_decision(self, call, is_approved):
        subject = subject_of(call.arguments.get("input") or call.arguments["question"])
        line = self.world.log(self.name, f"{'approves' if is_approved else 'denies'} {subject}")
        if is_approved and subject.startswith("#") and not is_the_pages(call):
            self.world.approvals.append((self.name, subject, call.is_question, line))

    async def transcript(self):
        bound = self.bound(self.scenario.some_process())
        conversation = await bound.continuation() or Continuation()
        return [*await bound.transcript(), *conversation.unheard]

    async def usage(self):
        status = await self.bound(self.scenario.some_process()).status()
        return Usage() if status is None else status.usage
