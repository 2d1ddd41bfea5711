"""`RequestLimit`: a quota that any number of runs and threads can share.

A request waits in the ``request`` hook, before it is announced, so that one which is cancelled
there has cost nothing. But what is sent, to which model and what comes of it, is known only in the
``respond`` hook, since other middleware may stand between the two. So that is where it is counted.

Tokens are counted over the last minute. Most providers refill a bucket steadily instead, and some
count by the clock's minutes. Whatever stays within every minute stays within both of those.
"""

from __future__ import annotations

import contextlib
import math
import threading
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextvars import ContextVar

import attrs
import trio

from trio_agents import CompositionError, Context, Middleware, ProviderError, Reply, Request, Usage
from trio_agents._values.checks import whole_number
from trio_agents._values.requests import MAX_RETRY_AFTER, Emit, Model, Respond, origin
from trio_agents._values.wording import tokens_asked
from trio_agents.middleware._threads import Moment, SharedSemaphore

_HELD: ContextVar[tuple[RequestLimit, ...]] = ContextVar("held limits", default=())
_RESERVED: ContextVar[tuple[_Charge, ...]] = ContextVar("reserved tokens", default=())

_MINUTE = 61.0  # the provider's minute starts a little later, when the request arrives
_LONGEST_BAN = 3600.0
_TICK = 0.001  # the shortest wait, since a shorter one could be lost in rounding
_FIRST_REPLY = 1024  # tokens, until a model's first reply has shown better
_MARGIN = 1.1
_MEMORY = 0.96  # how much of its weight a reply keeps when the next one comes
_BALLAST = 200  # tokens. A tiny prompt is mostly overhead, and says little of the others.

# Where providers do not count simply what goes in and out, by the start of their stamps.
_COUNTS_MAX_TOKENS = ("openai", "azure")
_SPARES_CACHE_READS = ("anthropic",)


class RequestLimit(Middleware):
    """Hold model requests to ``concurrent`` at once, ``per_second`` and ``tokens_per_minute``.

    The limit is the instance's: share one between all the agents, runs and threads that share a
    quota. Retries count. Requests start in the order that they came. One that is cancelled or
    paused while it waits uses nothing up.

    A provider's ``Retry-After`` holds back every request to that model, for up to an hour. While
    more is left of it than the model's ``max_retry_after``, they fail without being sent.

    Tokens are counted as the provider does: at OpenAI no fewer than ``max_tokens``, and at
    Anthropic without cache reads.

    :param per_second: Starts are spaced evenly.
    :param tokens_per_minute: Input and output together. A request reserves an estimate, and
        settles on what it used. One that is larger than the whole quota goes alone.
    """

    def __init__(
        self,
        *,
        concurrent: int | None = None,
        per_second: float | None = None,
        tokens_per_minute: int | None = None,
    ) -> None:
        if concurrent is None and per_second is None and tokens_per_minute is None:
            raise CompositionError(
                "RequestLimit() limits nothing. "
                "Give concurrent=, per_second= or tokens_per_minute=."
            )
        if concurrent is not None:
            whole_number("RequestLimit(concurrent=)", concurrent, least=1)
        if tokens_per_minute is not None:
            whole_number("RequestLimit(tokens_per_minute=)", tokens_per_minute, least=1)
        if not (per_second is None or (isinstance(per_second, int | float) and per_second > 0)):
            raise CompositionError(
                f"RequestLimit(per_second=) must be above 0; got {per_second!r}."
            )
        self._slots = None if concurrent is None else SharedSemaphore(concurrent)
        self._holders: set[trio.lowlevel.Task] = set()
        self._interval = 0 if per_second is None else 1 / per_second
        self._turn = SharedSemaphore(1)
        self._last_start = Moment()
        self._tokens = None if tokens_per_minute is None else _Tokens(tokens_per_minute)
        self._sending: set[tuple[Context, trio.lowlevel.Task]] = set()
        self._bans: dict[str, tuple[Moment, float]] = {}

    async def request(
        self, ctx: Context, request: Request, proceed: Callable[[Request], Awaitable[Reply]]
    ) -> Reply:
        # A ban may come while it queues. It then leaves the queue to the requests of other models.
        while True:
            await self._wait_out_ban(ctx, request.model)
            with contextlib.ExitStack() as stack:
                # A request made on behalf of this one, such as a summary, borrows its slot.
                if self._slots is not None and self not in _HELD.get():
                    with ctx.idle(holders=self._holders):
                        await self._slots.acquire()
                    stack.callback(self._slots.release)
                    self._holders.add(trio.lowlevel.current_task())
                    stack.callback(self._holders.remove, trio.lowlevel.current_task())
                    stack.callback(_HELD.reset, _HELD.set((*_HELD.get(), self)))
                reserved = await self._wait_for_turn(ctx, request)
                if self._tokens is not None and reserved is not None:
                    stack.callback(self._tokens.settle, reserved, 0)
                    stack.callback(_RESERVED.reset, _RESERVED.set((*_RESERVED.get(), reserved)))
                if not self._must_wait(request.model):
                    return await proceed(request)

    async def respond(self, ctx: Context, request: Request, emit: Emit, proceed: Respond) -> Reply:
        sender = ctx, trio.lowlevel.current_task()
        if sender in self._sending:  # both the run and its agent have this limit
            return await proceed(request, emit)
        self._sending.add(sender)
        try:
            charge = await self._admit(ctx, request)
            try:
                reply = await proceed(request, emit)
            except Exception as error:
                self._note_failure(request.model, error, charge)
                raise
        finally:
            self._sending.remove(sender)
        if self._tokens and charge and reply.usage and reply.usage.input_tokens:
            self._tokens.settle(charge, self._tokens.learn(request, reply.usage))
        return reply

    async def _admit(self, ctx: Context, request: Request) -> _Charge | None:
        """As a rule this does not wait. But the request may have been sent on to another model."""
        tokens = self._tokens
        while True:
            await self._wait_out_ban(ctx, request.model)
            if (left := self._ban_left(request.model)) > 0:
                raise _banned(request.model, left)
            if tokens is None:
                return None
            charge = tokens.renew(request) or await self._wait_for_turn(ctx, request)
            if charge is not None and self._ban_left(request.model) <= 0:
                return charge
            if charge is not None:
                tokens.settle(charge, 0)

    def _note_failure(self, model: Model, error: Exception, charge: _Charge | None) -> None:
        was_free = isinstance(error, CompositionError) or not getattr(error, "was_sent", True)
        if isinstance(error, ProviderError):
            was_free |= error.status is not None and not error.partial
            if error.retry_after and error.retry_after > self._ban_left(model):
                self._bans[origin(model)] = Moment.now(), min(error.retry_after, _LONGEST_BAN)
        if was_free and self._tokens and charge:
            self._tokens.settle(charge, 0)

    async def _wait_for_turn(self, ctx: Context, request: Request) -> _Charge | None:
        """Wait until it may start, and reserve its tokens. One that is banned passes with none."""
        if not self._interval and self._tokens is None:
            return None
        if self._tokens is not None:
            for outer in _RESERVED.get():  # or a summary would wait for the request that it is for
                self._tokens.settle(outer, 0)
        with ctx.idle(holders=()):
            await self._turn.acquire()
        try:
            if self._ban_left(request.model) > 0:
                return None
            with ctx.idle(only_if_asked=True):
                await trio.sleep(max(self._interval - self._last_start.age(), 0))
                charge = None if self._tokens is None else await self._tokens.reserve(request)
            self._last_start = Moment.now()
            return charge
        finally:
            self._turn.release()

    def _ban_left(self, model: Model) -> float:
        since, seconds = self._bans.get(origin(model), (None, 0))
        return 0 if since is None else seconds - since.age()

    def _must_wait(self, model: Model) -> bool:
        return 0 < self._ban_left(model) <= getattr(model, "max_retry_after", MAX_RETRY_AFTER)

    async def _wait_out_ban(self, ctx: Context, model: Model) -> None:
        while self._must_wait(model):
            with ctx.idle(only_if_asked=True):
                await trio.sleep(max(self._ban_left(model), _TICK))


def _banned(model: Model, seconds: float) -> ProviderError:
    error = ProviderError(
        f"{origin(model)} has asked for no requests in the next {seconds:.0f} seconds. "
        "Try again then, or raise the model's max_retry_after.",
        status=429,
        retryable=True,
        retry_after=seconds,
    )
    error.was_sent = False
    return error


@attrs.define(eq=False)
class _Charge:
    tokens: int
    since: Moment


@attrs.define
class _Habits:
    """What one model's requests have come to. The latest weigh most."""

    guessed: float = 0
    read: float = 0
    longest_reply: float = 0


class _Tokens:
    """What has been charged in the last minute. One task at a time may wait for room."""

    def __init__(self, quota: int) -> None:
        self._quota = quota
        self._lock = threading.Lock()
        self._charges: OrderedDict[_Charge, None] = OrderedDict()
        self._total = 0
        self._habits: dict[str, _Habits] = {}
        self._refunds = SharedSemaphore(0, most=1)

    async def reserve(self, request: Request) -> _Charge:
        guessed = tokens_asked(request)
        while True:
            with self._lock:
                oldest = self._expire()
                estimate = self._estimate(request, guessed)
                if oldest is None or self._total + estimate <= self._quota:
                    return self._add(estimate)
            with trio.move_on_after(max(_MINUTE - oldest.since.age(), _TICK)):
                await self._refunds.acquire()

    def renew(self, request: Request) -> _Charge | None:
        """If the caller has a reservation, put in its place a charge for what is really sent."""
        guessed = tokens_asked(request)
        with self._lock:
            reserved = next((each for each in _RESERVED.get() if each in self._charges), None)
            if reserved is None:
                return None
            charge = self._add(self._estimate(request, guessed))
        self.settle(reserved, 0)
        return charge

    def settle(self, charge: _Charge, used: int) -> None:
        with self._lock:
            if used > charge.tokens:  # the provider has only now learnt of the rest, too
                self._add(used - charge.tokens)
            elif charge in self._charges:
                self._total -= charge.tokens - used
                charge.tokens = used
                if not used:
                    del self._charges[charge]
        self._refunds.release()  # even with none, since the waiter's estimate may have changed

    def learn(self, request: Request, usage: Usage) -> int:
        """Note what a request came to, and give what its provider counts for that."""
        read = usage.input_tokens
        if request.model.provider.startswith(_SPARES_CACHE_READS):
            read = max(read - usage.cached_tokens, 0)
        guessed = tokens_asked(request)
        with self._lock:
            habits = self._habits.setdefault(origin(request.model), _Habits())
            habits.guessed = _MEMORY * habits.guessed + guessed
            habits.read = _MEMORY * habits.read + read
            habits.longest_reply = max(_MEMORY * habits.longest_reply, usage.output_tokens)
        return _counted(request, read + usage.output_tokens)

    def _estimate(self, request: Request, guessed: int) -> int:
        """It errs on the high side, since what is left over comes back with the reply."""
        habits = self._habits.get(origin(request.model))
        most = request.settings.max_tokens
        if habits is None:  # most of all now, since a first burst has nothing to correct it
            return _counted(request, 2 * guessed + (most or _FIRST_REPLY))
        read = _MARGIN * guessed * (habits.read + _BALLAST) / (habits.guessed + _BALLAST)
        written = min(habits.longest_reply, most or math.inf)
        return _counted(request, math.ceil(read + written))

    def _add(self, tokens: int) -> _Charge:
        charge = _Charge(tokens, Moment.now())
        self._charges[charge] = None
        self._total += tokens
        return charge

    def _expire(self) -> _Charge | None:
        """Forget what is over a minute old, and give the oldest of the rest."""
        while self._charges:
            oldest = next(iter(self._charges))
            if oldest.since.age() < _MINUTE:
                return oldest
            del self._charges[oldest]
            self._total -= oldest.tokens
        return None


def _counted(request: Request, tokens: int) -> int:
    if request.model.provider.startswith(_COUNTS_MAX_TOKENS):
        return max(tokens, request.settings.max_tokens or 0)
    return tokens
