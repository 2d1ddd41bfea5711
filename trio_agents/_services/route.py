"""The three middleware, and the one order in which they act."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import math
import os
from collections.abc import AsyncIterator, Awaitable, Mapping
from decimal import Decimal

import attrs

from trio_agents import CompositionError, Context, File, Middleware, Snapshot, Usage
from trio_agents._extras import needs_extra
from trio_agents._services import jobs
from trio_agents._services.batch import BatchBlock, Delivery
from trio_agents._services.prices import PriceList, checked_rates
from trio_agents._services.remote import release_all
from trio_agents._services.sources import Source, SourceBlock
from trio_agents._values.checks import OVERRIDES, seconds
from trio_agents._values.requests import Emit, Model, Reply, Request, Respond, Through, ask_model
from trio_agents.models._shared.base import HTTPModel


@attrs.frozen
class Route:
    """How one request reaches its model. See `Middleware.route`."""

    prices: PriceList | None = None
    sources: tuple[SourceBlock, ...] = ()
    batch: BatchBlock | None = None
    is_recorded: bool = False
    """Then it is sent at once, and the hooks see its sources, inline. A recording has to replay
    with no network, and would never see the same ids twice."""

    @classmethod
    def of(cls, chosen: object) -> Route:
        """The route so far, to which a middleware adds itself."""
        if not isinstance(chosen, Route | None):
            raise CompositionError(
                "Prices, sources, batches and recordings cannot follow a middleware that has a "
                "route of its own. Put that one last in the list."
            )
        return chosen or cls()

    def __call__(
        self, ctx: Context, request: Request, emit: Emit, through: Through
    ) -> Awaitable[Reply]:
        is_stand_in = OVERRIDES.get() is not None and not isinstance(request.model, HTTPModel)
        send: Respond = ask_model
        if self.is_recorded:
            send = self._with_sources(ctx, through(send))
        elif self.batch is not None and not is_stand_in:
            delivery = Delivery(self.batch, ctx, self.prices, self.sources)
            send = functools.partial(delivery.around, through)
        else:
            if self.prices is not None:  # so that a reply which a hook refuses has its exact price
                send = functools.partial(self.prices.on_arrival, send)
            send = through(self._with_sources(ctx, send))
        if self.prices is not None:
            return self.prices.around(ctx, send, request, emit)
        return send(request, emit)

    def _with_sources(self, ctx: Context, send: Respond) -> Respond:
        if not self.sources:
            return send
        return functools.partial(
            self.sources[0].send, self.sources, ctx, send, is_inline=self.is_recorded
        )


class Prices(Middleware):
    """Price each request, so that `Usage.cost` is in dollars and ``Budget(cost=)`` can hold.

    The prices are those that ``genai-prices`` was installed with; nothing is fetched. A cost that
    a provider or a CLI reports is used as it is. A request that cannot be priced is counted in
    `Usage.unpriced_requests`, and under ``Budget(cost=)`` it is an error.

    A gateway is priced as the vendor behind it, unless its model has a ``provider`` of its own. A
    model that forwards to another, or whose name has no price, is priced as the one that answered.
    In a batch, a request reserves a token for every 3 bytes of text, with no caching, and
    ``max_tokens`` for the reply. Without that it reserves 128,000 until some replies have come, and
    then twice the longest of them.

    :param overrides: Prices by a model's name or ``"provider:name"``, in dollars for a million
        tokens: ``{"my-model": {"input_mtok": 0.2, "output_mtok": 0.8}}``. In a batch they halve.
    """

    def __init__(
        self, overrides: Mapping[str, Mapping[str, Decimal | float | str]] | None = None
    ) -> None:
        with needs_extra("prices", "Prices"):
            if importlib.util.find_spec("genai_prices") is None:  # it is slow to import
                raise ModuleNotFoundError(name="genai_prices")
        if not isinstance(overrides, Mapping | None):
            raise CompositionError(
                f"Prices(overrides=) takes a dict by model name; got {type(overrides).__name__}."
            )
        self._rates = {name: checked_rates(name, each) for name, each in (overrides or {}).items()}

    def price(self, model: Model, usage: Usage) -> Decimal | None:
        return PriceList(self._rates).cost(model, usage)

    def route(self, route: object) -> Route:
        ours = Route.of(route)
        outer = {} if ours.prices is None else ours.prices.overrides
        return attrs.evolve(ours, prices=PriceList({**outer, **self._rates}))


@contextlib.asynccontextmanager
async def open_sources(
    *files: File | str | os.PathLike[str], cache: bool = True, ttl: float = 3600
) -> AsyncIterator[Middleware]:
    """Yield a middleware that puts ``files`` ahead of every conversation, as instructions are.

    Each is uploaded once for each provider and key, when a request first needs it, or is sent
    inline where there are no uploads. A path is read only as it is uploaded. However the block
    ends, its uploads and caches are deleted, except those that a paused run's batch job reads.
    That is shielded and bounded, and what it cannot delete is logged.

    An upload belongs to the block, and goes on if the agent that began it is cancelled. Every call
    goes to the model's ``base_url``, even where a reply names another address. A block holds at
    most 16 of Gemini's caches; further agents, and one whose cache is refused, do without. On
    leaving, it waits up to 2 seconds for a create that is in flight, and then looks for the thing
    by a tag in its name.

    :param cache: Have the provider cache the files, and send the first request ahead of the rest.
    :param ttl: The seconds after which an upload or a cache expires by itself, as nearly as the
        provider allows. One that is still needed then is made again.
    :raises OSError: if a path cannot be read.
    """
    seconds("open_sources(ttl=)", ttl)
    if not 0 < ttl < math.inf:
        raise CompositionError(
            f"open_sources(ttl=) must be above 0 and finite; got {ttl!r}. "
            "It is what cleans up after a process that is killed."
        )
    block = SourceBlock([await Source.open(file) for file in files], cache, ttl)
    try:
        async with block.tasks.open():
            yield Sources(block)
    finally:
        await release_all(block.made, block)


class Sources(Middleware):
    def __init__(self, block: SourceBlock) -> None:
        self._block = block

    def route(self, route: object) -> Route:
        ours = Route.of(route)
        return attrs.evolve(ours, sources=tuple(dict.fromkeys([*ours.sources, self._block])))


@contextlib.asynccontextmanager
async def open_batch(
    *, wait: bool = True, gather: float = 2, poll: float = 60
) -> AsyncIterator[Batch]:
    """Yield a middleware that sends requests as batch jobs, at half the price and within a day.

    However the block ends, it asks the provider to cancel the jobs that have not, and deletes
    their files. It spares those that a snapshot owns. That is shielded and bounded, and what it
    cannot remove is logged. A model that has no batch API is a `CompositionError`.

    A job is given up once its provider could not be reached at 30 polls in a row. Requests that
    find the account's queue full wait for the block's own jobs to end, and at OpenAI up to a day
    for other programs' too.

    :param wait: If false, a run pauses once its requests are submitted, and its snapshot owns the
        jobs. Resuming it collects them, or pauses again.
    :param gather: A job is sent once no request has come for this many seconds.
    :param poll: The seconds between two looks at a job.
    """
    for name, value in [("gather", gather), ("poll", poll)]:
        seconds(f"open_batch({name}=)", value)
        if value == math.inf:
            raise CompositionError(f"open_batch({name}=) must be finite, or no reply would come.")
    block = BatchBlock(wait, gather, poll)
    async with block.tasks.open():
        yield Batch(block)


class Batch(Middleware):
    """The middleware that `open_batch` yields."""

    def __init__(self, block: BatchBlock) -> None:
        self._block = block

    def route(self, route: object) -> Route:
        ours = Route.of(route)
        return attrs.evolve(ours, batch=ours.batch or self._block)

    async def status(self, snapshot: Snapshot, *models: Model | str) -> dict[str, str]:
        """Where each of ``snapshot.jobs`` stands, by its id. ``models`` supply the keys.

        Each is ``"running"``, ``"completed"``, ``"failed"``, ``"expired"`` or ``"cancelled"``;
        ``"missing"`` if the provider has no such job; or ``"unknown"`` if its id never came.
        """
        return await jobs.status(snapshot, models)

    async def cancel(self, snapshot: Snapshot, *models: Model | str) -> None:
        """Ask that each of ``snapshot.jobs`` be cancelled, and delete its files and caches.

        ``models`` supply the keys. If one job fails, the rest are tried before that is raised.
        It is safe to call this again, so also after it was cancelled.
        """
        await jobs.cancel(snapshot, models)
