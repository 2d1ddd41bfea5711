"""A serving block: it claims submitted runs, and performs each in a task of its own.

The runs are shielded from whatever ends the block. They are asked to pause instead, and the shield
gets a deadline. Either way a run goes back in the queue, in the commit that gives up its key.
"""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import math
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

import attrs
import sqlalchemy as sa
import trio

from trio_agents._format.events import Failed
from trio_agents._format.parts import Changes
from trio_agents._format.snapshot import contents_of
from trio_agents._format.values import restore
from trio_agents._nursery import open_nursery
from trio_agents._run.channel import Channel
from trio_agents._run.invocation import Runnable
from trio_agents._run.start import Options, Start
from trio_agents._values import checks
from trio_agents._values.continuation import Continuation
from trio_agents._values.errors import AgentError, CompositionError
from trio_agents.store import _queue
from trio_agents.store._binding import Binding
from trio_agents.store._contents import BEGUN_BY, Count, KeyContents
from trio_agents.store._database import Database, DatabaseFault
from trio_agents.store._intake import Order, check_is_outermost
from trio_agents.store._lease import Lease, LeaseLost, Stopped, new_token
from trio_agents.store._log import Log, ending_of
from trio_agents.store._mail import POLL_SECONDS
from trio_agents.store._nearby import QUEUE, WATCHED_SECONDS, nearby, wait
from trio_agents.store._queue import CLAIMED_AT_ONCE, MAX_DEATHS, Claim, Claimer, Offer, Submission
from trio_agents.store._rows import Writes, reading
from trio_agents.store._stored_run import StoredRun
from trio_agents.store._tables import id_of, read_value, write_value
from trio_agents.store._turns import Stamp
from trio_agents.store._writer import RunEnd, Summary

_SAVE_SECONDS = {True: 0.09375, False: 2}  # the log, by whether it is watched through the database
_SWEEP_SECONDS = 10

_LOGGER = logging.getLogger("trio_agents.store")


async def submit(
    binding: Binding, order: Order, worker: Worker | None = None, *, revives: bool = True
) -> str:
    """Queue a run, with the order's ``run_id`` if it has one, and give its id.

    If its turn has come and ``worker`` has room, it starts there, in the caller's context.
    For ``revives``, see `enqueue`.
    """
    submission = shape = stages = None
    if order.input is not None or order.post is not None:
        input = KeyContents({}, binding.flow).store_input(order.input)
        stamp = None if order.stamp is None else attrs.asdict(order.stamp)
        submission = write_value(Submission(input, order.restart, order.turn, stamp, order.post))
    elif not binding.teller and (snapshot := await binding.read(lambda found: found.snapshot)):
        shape = _queue.digest_of(contents_of(snapshot).shape)
    if binding.flow.is_unnamed and not binding.queue:
        stages = json.dumps(sorted(_queue.stages_of(binding.flow))).encode()
    given = order.options.run_id
    to, flow = binding.address, _queue.name_in(binding.queue, binding.label)
    terms = flow, new_token() if given is None else given, submission, shape, given is None
    with contextlib.nullcontext() if worker is None else worker.claiming(1) as claimer:

        def work(connection: sa.Connection) -> tuple[str, list[Claim]]:
            run_id = _queue.enqueue(connection, to, *terms, revives=revives, stages=stages)
            return run_id, [] if claimer is None else claimer.claim(connection, [to.id])

        run_id, claims = await binding.database.transact(work)
        if worker is not None:
            worker.start(claims)
    to.ring()
    return run_id


class Worker:
    def __init__(
        self,
        database: Database,
        flows: Sequence[Runnable],
        earlier: Sequence[Runnable],
        options: Options,
        *,
        limit: int,
        drain: float,
        queue: str = "",
    ) -> None:
        checks.whole_number("serve(limit=)", limit, least=1)
        checks.seconds("serve(drain=)", drain)
        names = [flow.label for flow in flows]
        for label in (label for label in names if names.count(label) > 1):
            raise CompositionError(
                f"serve() has two flows named {label!r}, and a submitted run knows its flow by "
                "name. Rename one with .named(), or list a former version in earlier=."
            )
        self.database = database
        self.options = options
        self.runs: set[ServedRun] = set()
        self.deadline: float | None = None
        """Once the block is being left, when the runs are cancelled."""
        self._limit = limit
        self._drain = drain
        self._reserved = 0
        self._has_opened = False
        self._passed: dict[bytes, float] = {}
        """Until when each key, by its id, is left to other workers."""
        self._flows: dict[tuple[bytes, bytes], Runnable] = {}
        self._offers: dict[bytes, Offer] = {}
        for flow in [*earlier, *flows]:
            name, shape = _queue.name_in(queue, flow.label), _queue.digest_of(flow.shape)
            self._flows[name, shape] = flow
            so_far = self._offers.get(name, Offer(name, None, []))
            shapes, stages = [*so_far.shapes, shape], so_far.stages | _queue.stages_of(flow)
            self._offers[name] = Offer(name, shape if flow in flows else None, shapes, stages)

    @contextlib.asynccontextmanager
    @trio.lowlevel.enable_ki_protection  # or a run could be left shielded, with no deadline
    async def open(self, *, takes_work: bool = True) -> AsyncIterator[None]:
        """Unless it ``takes_work``, it performs only what `submit` and `claim` start in it."""
        checks.on_trio("serve()", "`async with aio.enter(store.serve(flow))`")
        check_is_outermost("serve() was called", "Serve from outside any run.")
        async with self.database.kept_open(), open_nursery() as self._nursery:
            await self._sweep()  # so a database that cannot be used says so here
            self._has_opened = True
            self._nursery.start_soon(self._keep_sweeping)
            if takes_work:
                self._nursery.start_soon(self._take_work)
            try:
                yield
            finally:
                self.deadline = trio.current_time() + self._drain
                for run in self.runs:
                    run.drain(self.deadline)
                if self._reserved:
                    self._nursery.start_soon(self._wait_for_claims)
                self._nursery.cancel_scope.cancel()

    def _claimer(self, most: int) -> Claimer | None:
        """``None`` if it has no room. There is none before `open`, or after it."""
        room = min(most, self._limit - len(self.runs) - self._reserved)
        if not self._has_opened or self.deadline is not None or room <= 0:
            return None
        has_suspect = any(run.is_suspect for run in self.runs)
        passed = [id for id, end in self._passed.items() if trio.current_time() < end]
        return Claimer(self.database, self._offers, new_token(), room, not has_suspect, passed)

    @contextlib.contextmanager
    def claiming(self, most: int) -> Iterator[Claimer | None]:
        """A block in which to claim runs and `start` them. It reserves their room."""
        claimer = self._claimer(most)
        room = 0 if claimer is None else claimer.room
        self._reserved += room
        try:
            yield claimer
        finally:
            self._reserved -= room
            if self.deadline is not None:
                nearby(self.database).ring(self)

    def start(self, claims: Sequence[Claim]) -> None:
        for claim in claims:
            run = self.make_run(self._flows[claim.flow, claim.shape], claim)
            self.runs.add(run)
            if self.deadline is not None:
                run.drain(self.deadline)
            self._nursery.start_soon(self._perform, run, name=run.flow.name)

    def make_run(self, flow: Runnable, claim: Claim) -> ServedRun:
        run = ServedRun(self.database, flow, claim, self.options)
        run.versions = [each for (name, _), each in self._flows.items() if name == claim.flow]
        return run

    async def _perform(self, run: ServedRun) -> None:
        try:
            await run.serve()
        finally:
            self.runs.remove(run)
            nearby(self.database).ring(QUEUE)

    async def _wait_for_claims(self) -> None:
        """Keep the nursery open for a caller whose claim is being committed."""
        with trio.CancelScope(shield=True):
            while self._reserved:
                await nearby(self.database).bell(self).wait()

    async def _take_work(self) -> None:
        while True:
            bell = nearby(self.database).bell(QUEUE)
            with _logging_faults():
                await self.claim()
            await wait(bell, POLL_SECONDS)

    async def claim(self, among: list[bytes] | None = None) -> None:
        """Start the runs that are ready: any, or those of the keys with these ids."""
        # The look takes no lock and reserves no room, since it mostly finds nothing.
        looker = self._claimer(CLAIMED_AT_ONCE)
        if looker is None:
            return
        look = functools.partial(looker.ready, among=among)
        ready = await self.database.transact(look, atomic=False)
        with self.claiming(len(ready)) as claimer:
            if claimer is not None:
                claim = functools.partial(claimer.claim, ids=[run.id for run in ready])
                self.start(await self.database.transact(claim))
        if len(ready) == CLAIMED_AT_ONCE:
            nearby(self.database).ring(QUEUE)

    async def _keep_sweeping(self) -> None:
        while True:
            await trio.sleep(_SWEEP_SECONDS)
            with _logging_faults():
                await self._sweep()

    async def _sweep(self) -> None:
        while await self.database.transact(functools.partial(_queue.sweep, self.database)):
            pass


@contextlib.contextmanager
def _logging_faults() -> Iterator[None]:
    try:
        yield
    except DatabaseFault as fault:
        _LOGGER.error("%s The serving block goes on trying.", fault)


class ServedRun(StoredRun):
    """One attempt at a submitted run. Whatever becomes of it, it keeps its key until it says so."""

    def __init__(self, database: Database, flow: Runnable, claim: Claim, options: Options) -> None:
        lease = Lease(database, claim.key, claim.token)
        super().__init__(database, flow, claim.key, Order(None, options), lease)
        self.claim = claim
        self.log = Log(claim.number, claim.attempt, flow.classes)
        self._number = claim.number
        self._deaths = claim.deaths
        self._shield = trio.CancelScope(shield=True)
        self._is_draining = False
        self._is_open = False
        self._is_watched = False
        self._began = trio.current_time()
        self._hurry = trio.Event()

    @property
    def is_suspect(self) -> bool:
        return self._deaths == MAX_DEATHS - 1

    def drain(self, deadline: float) -> None:
        self._is_draining = True
        self._shield.deadline = deadline
        if self._is_open:
            self.pause()

    async def serve(self) -> None:
        here, id = nearby(self._database), id_of(self._key)
        here.logs[id] = self.log
        here.ring(id)
        try:
            with self._shield:
                if not self._is_draining:
                    await self._attempt()
        finally:
            await self._settle()
            self.log.close()
            if here.logs.get(id) is self.log:
                del here.logs[id]
        if isinstance(self.ending, Failed) and not isinstance(self.ending.error, Stopped):
            self.report(self.ending.error)

    def report(self, error: Exception) -> None:
        what = "was cut short" if isinstance(error, DatabaseFault | LeaseLost) else "failed"
        _LOGGER.error(
            "The run of %r under the key %r %s", self.flow.label, self._key, what, exc_info=error
        )

    async def _attempt(self) -> None:
        try:
            await self.open(self.log)
        except Exception as error:
            self.ending = ending_of(self.flow, Failed, error)
            return
        try:
            self._is_open = True
            if self._is_draining:
                self.pause()
            async with open_nursery() as nursery:
                nursery.start_soon(self._keep_saving)
                await self.log.ended.wait()
                nursery.cancel_scope.cancel()
        finally:
            self._is_open = False
            await self.close()

    async def _keep_saving(self) -> None:
        while True:
            await self.log.news.wait()
            await wait(self._hurry, _SAVE_SECONDS[self._is_watched])
            if self._hurry.is_set():
                self._hurry = trio.Event()
            if self._line is not None and self.log.news.is_set():
                self._line.invocation.run.save_soon()

    async def _settle(self) -> None:
        """Say how it ended, if it never came to a commit that did."""
        if isinstance(self.ending, Failed):
            self._last, state = self.ending, "failed"
        elif self.earlier is not None:
            self._conclude(self.earlier.output, self.earlier.usage)
            state = "idle"
        else:
            state = "interrupted"
        # Otherwise the key is as another run left it.
        is_ours = self._found.state == "queued" or self._found.run == self._number
        left = state if is_ours and state == "failed" else None
        summary = Summary(left, None, None, run=self._found.run, end=self._end(state))
        await self._lease.release_if_possible(summary, self.log.seal())

    async def begin(self, channel: Channel | None) -> Start:
        if self.claim.submission is not None:
            given = read_value(self.claim.submission, Submission)
            with reading():
                self.input = restore(given.input, self.flow.classes)
            stamp = None if given.stamp is None else Stamp(**given.stamp)
            terms = given.turn, None, given.restart, stamp
            self._order = Order(self.input, self.options, *terms, post=given.post)
        start = await super().begin(channel)
        if self._deaths >= MAX_DEATHS:
            raise AgentError(
                f"{MAX_DEATHS} processes in a row died, or lost their database, while they had "
                "this run, and it finished no step. Find the cause, and then submit() it again."
            )
        self.log.save = self._save
        return start

    async def append(self, changes: Changes) -> None:
        await super().append(changes)
        if self._deaths and self.log.has_progressed:
            self._deaths = 0
            await _queue.forgive(self._database, self.claim)

    async def give_up(self) -> None:
        pass

    def hear(self, letters: dict[str, bytes], is_stopped: bool, unwatched: float) -> None:
        super().hear(letters, is_stopped, unwatched)
        # Watchers that are now reading the memory marked the key while the run was queued.
        age = trio.current_time() - self._began if self.log.watchers else math.inf
        was_watched, self._is_watched = self._is_watched, unwatched < min(age, WATCHED_SECONDS)
        if self._is_watched and not was_watched:
            self._hurry.set()

    def _take_writes(self, *, sweep: bool = False) -> Writes:
        return super()._take_writes(sweep=sweep) | self.log.seal()

    async def _last_writes(self, state: str) -> Writes:
        writes = await super()._last_writes(state)
        return writes if self._summary is None else writes | self.log.seal()

    def _end(self, state: str) -> RunEnd | None:
        # Any other interruption, such as a tool's `SystemExit`, ends the process, and is a death.
        if state in ("interrupted", "paused") and self._is_draining:
            state = "queued"
        if isinstance(self._last, Failed) and isinstance(self._last.error, DatabaseFault):
            return None  # it is no fault of the run's, so it counts as a death
        return super()._end(state)

    async def _save(self) -> None:
        if self._line is not None:
            await self._line.invocation.run.checkpoint()


class EdgeRun(ServedRun):
    """For an edge that decides what a submission means once its turn has come."""

    def input_from(self, submitted: Any) -> object:
        return submitted

    async def follow(self, last: int) -> bool:
        """Whether to go on from the conversation's last turn, or else to take its place.

        ``last`` is the number of the run that began it, or 0. A run that is blocked begins none.
        """
        return True

    async def abandon_jobs(self) -> None:
        """Cancel the key's batch jobs, for which nobody will come. A refusal is only logged."""
        await self._cancel_jobs(self._contents.drop_jobs())

    async def _prepare(self) -> None:
        if self.claim.submission is None:
            return
        self.input, turn = self.input_from(self.input), None
        if self.flow.converses:
            follows = await self.follow((self._contents.rows.get(BEGUN_BY) or Count(0)).value)
            turn = self.claim.run_id if follows else self._turns.label_of(self._turns.last)
        self._order = attrs.evolve(self._order, input=self.input, turn=turn)

    def _replace_run(self) -> Continuation | None:
        self._contents.rows.put(BEGUN_BY, Count(self.claim.number))
        return super()._replace_run()
