"""A batched request, from when it is made until the hooks have passed its reply."""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import weakref
from collections.abc import Hashable, Iterator, Sequence
from decimal import Decimal
from typing import Any

import attrs
import trio

from trio_agents import BudgetExceeded, CompositionError, Context, File, ProviderError, Usage
from trio_agents._convert import jsontext
from trio_agents._services.jobs import (
    LIFETIME,
    Later,
    NewJob,
    OldJob,
    OpenJob,
    SendAgain,
    Terms,
    Throttle,
)
from trio_agents._services.prices import BATCHED, PriceList, estimate
from trio_agents._services.remote import account_of
from trio_agents._services.sources import Need, SourceBlock
from trio_agents._services.tasks import MUST_WAIT, SharedTasks, mark_unsent, own_copy
from trio_agents._values.checks import refuse_under_override
from trio_agents._values.messages import AssistantMessage, Text, Thinking, ToolCall
from trio_agents._values.requests import CaughtCall, Emit, Stop, Through, origin
from trio_agents._values.stored import from_stored, to_stored
from trio_agents.models import CallDelta, Model, ReasoningDelta, Reply, Request, TextDelta
from trio_agents.models._shared.encoding import in_batches
from trio_agents.models._shared.services import HOUR

_MARGIN = 25 * HOUR  # a job is meant to end within a day
_SHORT_REPLY = 1024
_LONGEST_REPLY = 128_000
_VERSION = 1
_PREFIX = "batch "
_A_BATCHED_REPLY = Reply(AssistantMessage([]), billed=BATCHED)

# One for each run, not for each block: a run's agents may be given different blocks.
_LEDGERS: weakref.WeakKeyDictionary[object, Ledger] = weakref.WeakKeyDictionary()


@attrs.frozen
class _Note:
    """What an agent's invocation remembers of its request, for when the run is resumed."""

    # Which request it is about. Not a hash of that: instructions may hold the time of day.
    turn: int
    messages: int

    job: str | None = None
    number: int = 0
    failures: int = 0
    reply: AssistantMessage | None = None
    """One that is paid for, and that the hooks have passed, but that the agent never took."""
    stop: Stop = "end"


def _key(request: Request) -> str:
    return _PREFIX + origin(request.model)  # under `Failover`, each model has its own


def _read(stored: object) -> _Note:
    return from_stored(stored, _Note, _VERSION, "snapshot's note of a batch job")


def _note_of(ctx: Context, request: Request) -> _Note:
    blank = _Note(ctx.sending.turn, len(request.continuation.messages))
    stored = ctx.noted(_key(request))
    note = blank if stored is None else _read(stored)
    return note if (note.turn, note.messages) == (blank.turn, blank.messages) else blank


def _write(ctx: Context, request: Request, **changes: Any) -> None:
    ctx.note(_key(request), to_stored(attrs.evolve(_note_of(ctx, request), **changes), _VERSION))


@attrs.define
class Ledger:
    """What is known of one run's jobs, from when it starts or resumes until it is over."""

    began_with_jobs: bool
    jobs: dict[str, OpenJob] = attrs.Factory(dict)
    """Those that a task is looking after."""
    answered: set[str] = attrs.Factory(set)
    """The invocations that have been given a reply, so that another request is a new one."""
    lost: dict[str, Exception] = attrs.Factory(dict)
    """Those whose request may be in a job that cannot be found. No retry may send it again."""

    @classmethod
    def of(cls, ctx: Context) -> Ledger:
        return _LEDGERS.setdefault(ctx.jobs.identity, cls(bool(ctx.jobs.records)))

    def take_over(self, ctx: Context, terms: Terms) -> None:
        """Look after the snapshot's jobs at this provider, even those that nobody will ask for."""
        untended = [job for job in ctx.jobs.records.values() if job.id not in self.jobs]
        records = [job for job in untended if job.provider == terms.account.model.provider]
        if not records:
            return
        claims = collections.defaultdict(list)
        for note in map(_read, ctx.jobs.notes(_PREFIX)):
            claims[note.job].append(note.number)
        for record in records:
            _start(OldJob(terms, record, claims[record.id]), terms)


def _start(job: OpenJob, terms: Terms) -> None:
    """Give ``job`` its task."""
    jobs = {} if terms.owner is None else Ledger.of(terms.owner).jobs

    async def tend() -> None:
        try:
            await job.tend()
        finally:
            del jobs[job.id]
            job.let_go.set()

    terms.tasks.start(tend)
    jobs[job.id] = job


class BatchBlock:
    """What the requests of one `open_batch` share."""

    def __init__(self, wait: bool, gather: float, poll: float) -> None:
        self.tasks = SharedTasks("open_batch()")
        self.gather = gather
        self.starved: set[Queue] = set()
        """The queues whose requests wait for a budget."""
        self.holders: weakref.WeakKeyDictionary[object, collections.Counter[bool]]
        """For each budget, the reservations that it will get back, by whether they are guesses."""
        self.holders = weakref.WeakKeyDictionary()
        self.longest: dict[str, int] = {}
        """The output tokens of each model's longest reply so far."""
        self._wait = wait
        self._poll = poll
        self._queues: dict[Hashable, Queue] = {}
        self._throttles: dict[Hashable, Throttle] = collections.defaultdict(Throttle)

    def terms_for(self, ctx: Context, model: Model) -> Terms:
        """How its request's job is looked after. This takes over the jobs that the run has."""
        self.tasks.check_open()
        refuse_under_override(f"The model {origin(model)}")
        account = account_of(model)
        if account is None:
            raise CompositionError(
                f"{origin(model)} has no batch API that open_batch() can use; OpenAI, "
                "Anthropic and Gemini do. Give the batch to only those agents that use one of them."
            )
        ledger, wait = Ledger.of(ctx), self._wait or MUST_WAIT.get()
        # Whoever collects a job deletes it. So one that a snapshot may own serves only that run.
        may_outlive = not wait or ctx.jobs.is_saved or ledger.began_with_jobs
        throttle = self._throttles[account.identity, model.name]
        owner = ctx if may_outlive else None
        terms = Terms(account, throttle, self.tasks, wait, self._poll, owner)
        ledger.take_over(ctx, terms)
        return terms

    def queue_for(self, terms: Terms) -> Queue:
        account = terms.account
        run = terms.owner and terms.owner.jobs
        key = (terms.throttle, account.model.provider, account.path, run)

        async def drain() -> None:
            try:
                await self._queues[key].drain()
            finally:
                del self._queues[key]

        if key not in self._queues:
            self.tasks.start(drain)
            self._queues[key] = Queue(self, terms)
        return self._queues[key]


@attrs.define(eq=False)
class Delivery:
    """One attempt of an agent at a request, during which a hook may send more than one."""

    block: BatchBlock
    ctx: Context
    prices: PriceList | None
    blocks: Sequence[SourceBlock]
    _collected: list[Ticket] = attrs.Factory(list)
    """Those whose replies are with the hooks."""

    @property
    def sources(self) -> list[File]:
        return [source.file for block in self.blocks for source in block.sources]

    async def around(self, through: Through, request: Request, emit: Emit) -> Reply:
        ctx = self.ctx
        answered = Ledger.of(ctx).answered
        note = _note_of(ctx, request)
        if note.reply is not None and ctx.idempotency_key not in answered:
            self.block.terms_for(ctx, request.model)
            reply = Reply(note.reply, note.stop, Usage(cost=Decimal(0)))
            await _deliver(reply, emit)
            ctx.sending.take_back(request.model)  # it was counted when it came
            answered.add(ctx.idempotency_key)
            return reply
        try:
            with ctx.sending.uncounted(request.model):
                reply = await through(self._send)(request, emit)
        except BaseException as error:
            for ticket in self._collected:
                ticket.end(error)
            raise
        for ticket in self._collected:
            ticket.end(None)
            # The job is about to be deleted. If anything can wait between here and the
            # conversation, the run may pause or die there, and this is the only copy.
            if ticket.terms.owner is not None and ctx.sending.reply_may_wait:
                _write(ctx, request, number=ticket.number, reply=reply.message, stop=reply.stop)
                answered.add(ctx.idempotency_key)
        return reply

    async def _send(self, request: Request, emit: Emit) -> Reply:
        while self._collected:  # a hook has chosen to ask again
            self._collected.pop().end(None)
        left_out: list[str] = []
        while True:
            ticket = Ticket(self, request, self.block.terms_for(self.ctx, request.model))
            try:
                reply = await ticket.collect()
                break
            except BaseException as error:
                if ticket.goes_again(error, left_out):
                    continue
                if not isinstance(error, Later):
                    raise
            await self.ctx.park()
        self._collected.append(ticket)
        await _deliver(reply, emit)
        return reply


class Ticket:
    """One request's place in a queue and then in a job, its note of that, and its reservation.

    A budget is checked before each request, and charged after it. That stops a run of direct
    requests within a few of its limit, but a job would have sent thousands before the first was
    charged. So each first reserves an estimate, and gives that back when its real cost is known.
    """

    def __init__(self, delivery: Delivery, request: Request, terms: Terms) -> None:
        self.ctx = delivery.ctx
        self.terms = terms
        self.body = b""
        owner = self.ctx.run_id if terms.owner else None
        self.need = Need(self.ctx, terms.account, LIFETIME, _MARGIN, owner)
        self._delivery = delivery
        self._block = delivery.block
        self._request = request
        self._job: OpenJob | None = None
        self.number = 0
        self._refusal: Exception | None = None
        self._placed = trio.Event()
        self._is_collected = False
        self._budgets = self.ctx.sending.cost_budgets
        self._least = self._cost(request.settings.max_tokens or _SHORT_REPLY)
        """What must be left of a budget for the request to be sent at all."""
        self._reserved = Decimal(0)
        self._holds_guess: bool | None = None
        """``None`` unless it has a reservation that it expects to give back."""

    async def collect(self) -> Reply:
        ledger = Ledger.of(self.ctx)
        if ledger.lost and self.ctx.idempotency_key in ledger.lost:
            raise own_copy(ledger.lost[self.ctx.idempotency_key])
        note = _note_of(self.ctx, self._request)
        if note.job in ledger.jobs and note.job in self.ctx.jobs.records:
            self._job, self.number = ledger.jobs[note.job], note.number
            # What it once reserved is not saved, and more than this may no longer fit.
            self._reserve(self._least, is_guess=self._request.settings.max_tokens is None)
            self._job.claim(self.number, self.terms)
        else:
            await self._queue_up()
        assert self._job is not None
        await self._job.submitted.wait()  # until then, a pause could lose track of it
        with self._pausable():
            outcome = await self._job.outcome(self.number)
        try:
            reply = self._billed(self.terms.account.reply(self._request, outcome))
        except CaughtCall as caught:
            caught.reply = caught.reply and self._billed(caught.reply)
            raise
        self._is_collected = True
        # A hook may now make a request of its own, which must not wait for this reservation.
        self._reserve(reply.usage.cost if reply.usage else None, is_guess=None)
        return reply

    def _pausable(self) -> contextlib.AbstractContextManager[None]:
        """A deploy cannot wait for a job. If it cancelled the run, that would be paid for twice."""
        if self.terms.owner is None:
            return contextlib.nullcontext()
        return self.ctx.idle(only_if_asked=True)

    def _billed(self, reply: Reply) -> Reply:
        model, prices = self._request.model, self._delivery.prices
        if reply.usage is not None:
            longest = self._block.longest
            longest[model.name] = max(longest.get(model.name, 0), reply.usage.output_tokens)
        reply = attrs.evolve(reply, billed={**reply.billed, **BATCHED})
        return reply if prices is None else prices.priced(model, reply)

    async def _queue_up(self) -> None:
        account, request, blocks = self.terms.account, self._request, self._delivery.blocks
        if blocks:
            request = await blocks[0].attach(blocks, request, self.need)
        self.body = account.body(request)
        size = len(account.line(0, self.body))
        if size > account.MAX_BYTES:
            raise CompositionError(
                f"The request has {size:,} bytes, and a whole job at {request.model.provider} may "
                f"have {account.MAX_BYTES:,}. Give its files to open_sources()."
            )
        with self._block.queue_for(self.terms).holding(self), self._pausable():
            await self._placed.wait()
        if self._refusal is not None:
            raise self._refusal

    def place(self, job: OpenJob, number: int) -> None:
        self.body = b""
        self._job, self.number = job, number
        if self.terms.owner is not None:
            _write(self.ctx, self._request, job=job.id, number=number, reply=None)
        self._placed.set()

    def refuse(self, error: Exception) -> None:
        self._refusal = error
        self._placed.set()

    # Ending

    def goes_again(self, error: BaseException, left_out: list[str]) -> bool:
        """End with ``error`` in place of a reply, and say if the request should queue up anew."""
        job, request = self._job, self._request
        failures = _note_of(self.ctx, request).failures
        if job is None or job.keeps_claims or not isinstance(error, Exception):
            self.end(error)
            return False
        if job.is_lost:
            repeat = Ledger.of(self.ctx).lost[self.ctx.idempotency_key] = own_copy(error)
            mark_unsent(repeat)
        # The note counts failures, as every other count starts again when the run is resumed.
        retries = self.terms.account.model.retries
        again = isinstance(error, SendAgain)
        if isinstance(error, ProviderError):
            failures += 1
            again = failures <= retries + 2 and self.terms.account.learn(request, error, left_out)
            if not again and (self.terms.wait or not error.retryable or not retries):
                failures = 0
            elif not again and failures > retries:
                error.retryable = False
                failures = 0
        if self.terms.owner is not None:
            _write(self.ctx, request, job=None, failures=failures)
        self._release()
        # Only the size of its text can show that the queue will never hold it.
        if isinstance(error, SendAgain) and error.refusal and self._text_tokens >= 2 * error.cap:
            raise own_copy(error.refusal) from None
        return again

    def end(self, error: BaseException | None) -> None:
        """Give up the claim on the job, unless a resumed run will come back for it."""
        job = self._job
        is_cancelled = error is not None and not isinstance(error, Exception)
        if job is None:
            assert error is not None
            mark_unsent(error)
        elif error is not None and not is_cancelled and not self._is_collected:
            mark_unsent(error)  # it is counted when it is collected
            return  # and the reservation stands, since the job is still to be paid for
        elif error is not None and is_cancelled and self._comes_back(job):
            mark_unsent(error)
            self._reserve(None, is_guess=None)
            return
        elif self._is_collected and self.terms.owner is not None:
            self.ctx.note(_key(self._request), None)
        self._release()

    def _comes_back(self, job: OpenJob) -> bool:
        is_pausing = self.ctx.is_pausing and job.submitted.is_set()
        # A snapshot's job goes on, since this block did not start it.
        return job.is_inherited or (is_pausing and self.terms.owner is not None)

    def _release(self) -> None:
        self._reserve(None, is_guess=None)
        if self._job is not None:
            self._job.release(self.number)

    # Budgets

    @functools.cached_property
    def _estimate(self) -> int:
        return estimate(self._request, self._delivery.sources)

    @property
    def _text_tokens(self) -> int:
        return estimate(self._request, self._delivery.sources, media=False)

    def _cost(self, output_tokens: int) -> Decimal:
        prices = self._delivery.prices
        if prices is None or not self._budgets:
            return Decimal(0)
        usage = Usage(input_tokens=self._estimate, output_tokens=output_tokens)
        return prices.cost(self._request.model, usage, _A_BATCHED_REPLY) or Decimal(0)

    def try_to_reserve(self) -> bool:
        """Set its likely cost aside, or say that it must wait.

        With no ``max_tokens``, a reply is taken to be the longest that a model can write until some
        have come, and then twice the longest of those. If that does not fit, the request goes
        alone. None goes while a resumed one is out, since what that reserves is only a guess.
        """
        amount = self._least
        if self._request.settings.max_tokens is None and self._budgets:
            seen = self._block.longest.get(self._request.model.name, _LONGEST_REPLY)
            likely = self._cost(min(max(2 * seen, _SHORT_REPLY), _LONGEST_REPLY))
            holders = [self._holders(budget) for budget in self._budgets]
            if any(each[True] for each in holders):
                return False
            if self._fits(likely):
                amount = likely
            elif any(each.total() for each in holders):
                return False
        if not self._fits(amount):
            return False
        self._reserve(amount, is_guess=False)
        return True

    def overrun(self) -> BudgetExceeded | None:
        """The error, if it does not fit, and no other request has anything to give back."""
        for budget in self._budgets:
            if budget.left <= self._least and not self._holders(budget).total():
                return budget.overrun(
                    f"The Budget(cost={budget.limit}) of {budget.owner!r} has ${budget.left:.4f} "
                    f"left, and the next request of the batch is estimated at "
                    f"${self._least:.4f}. Raise that limit, or set a lower Settings(max_tokens=)."
                )
        return None

    def _fits(self, amount: Decimal) -> bool:
        # Something must be left over, or the budget would refuse others as if it were spent.
        return all(budget.left > amount for budget in self._budgets)

    def _holders(self, budget: object) -> collections.Counter[bool]:
        return self._block.holders.setdefault(budget, collections.Counter())

    def _reserve(self, amount: Decimal | None, *, is_guess: bool | None) -> None:
        """Hold ``amount``, in place of what it held before."""
        amount = amount or Decimal(0)
        for budget in self._budgets:
            budget.reserve(amount - self._reserved)
            for kind, change in (self._holds_guess, -1), (is_guess, 1):
                if kind is not None:
                    self._holders(budget)[kind] += change
        if self._budgets and (self._holds_guess is not None or amount < self._reserved):
            for queue in self._block.starved:
                queue.stir()
        self._reserved, self._holds_guess = amount, is_guess


class Queue:
    """The requests that can share a job: they have one model, one key, and perhaps one run."""

    def __init__(self, block: BatchBlock, terms: Terms) -> None:
        self._block = block
        self._terms = terms
        self._tickets: dict[Ticket, None] = {}
        self._quiet_at = math.inf
        self._timer = trio.CancelScope()

    @contextlib.contextmanager
    def holding(self, ticket: Ticket) -> Iterator[None]:
        self._tickets[ticket] = None
        self.stir()
        try:
            yield
        finally:
            self._tickets.pop(ticket, None)
            if not self._tickets:
                self._timer.cancel()

    def stir(self) -> None:
        """Look at the tickets again, once nothing has happened for ``gather`` seconds."""
        if self._quiet_at == math.inf:
            self._timer.cancel()
        self._quiet_at = trio.current_time() + self._block.gather

    async def drain(self) -> None:
        """Place every ticket, or refuse it."""
        starved = self._block.starved
        try:
            while self._tickets:
                with trio.CancelScope() as self._timer:
                    await trio.sleep_until(self._quiet_at)
                starved.discard(self)
                if trio.current_time() >= self._quiet_at:
                    self._quiet_at = math.inf
                    jobs = self._dispatch()
                    starved.add(self)
                    if jobs and self._terms.throttle.limit < math.inf:
                        for job in jobs:
                            await job.decided.wait()
                        self.stir()
        finally:
            starved.discard(self)
            for ticket in self._tickets:
                ticket.refuse(self._terms.tasks.closed())

    def _dispatch(self) -> list[OpenJob]:
        taken: list[Ticket] = []
        for ticket in sorted(self._tickets, key=_written_order):
            if len(taken) + 1 <= self._terms.throttle.limit and ticket.try_to_reserve():
                taken.append(ticket)
        jobs: list[OpenJob] = []
        account = self._terms.account
        wrapping = len(account.line(account.MAX_REQUESTS, b""))  # at most, around each body
        sized = [(ticket, wrapping + len(ticket.body)) for ticket in taken]
        for tickets in in_batches(sized, account.MAX_REQUESTS, account.MAX_BYTES):
            lines = [account.line(number, ticket.body) for number, ticket in enumerate(tickets)]
            job = NewJob(self._terms, lines, {f for each in tickets for f in each.need.reads})
            _start(job, self._terms)
            jobs.append(job)
            for number, ticket in enumerate(tickets):
                del self._tickets[ticket]
                ticket.place(job, number)
        for ticket in list(self._tickets):
            # There may be room when the run is resumed.
            if refusal := ticket.overrun() or (None if self._terms.wait else Later()):
                del self._tickets[ticket]
                ticket.refuse(refusal)
        return jobs


def _written_order(ticket: Ticket) -> list[tuple[int, str]]:
    """So that a budget goes to the first items of a `map`, and not to those that ran first."""
    return [(len(segment), segment) for segment in ticket.ctx.path]


async def _deliver(reply: Reply, emit: Emit) -> None:
    """Give the reader what a stream would have, with one piece for each part."""
    if reply.usage is not None:
        await emit(reply.usage)
    for part in reply.message.parts:
        match part:
            case Text():
                await emit(TextDelta(part.text))
            case Thinking():
                await emit(ReasoningDelta(part.text))
            case ToolCall():
                await emit(CallDelta(part.id, part.name, jsontext.dumps(part.arguments).decode()))
