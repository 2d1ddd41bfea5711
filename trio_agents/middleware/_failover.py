"""`Failover`: another model for a request that fails."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

import attrs

from trio_agents import (
    CompositionError,
    Context,
    Middleware,
    ProviderError,
    Refusal,
    Reply,
    Request,
)
from trio_agents._nursery import raise_first
from trio_agents._values.callbacks import call, check_callable
from trio_agents._values.requests import origin
from trio_agents.middleware._compaction import has_history
from trio_agents.models import Model
from trio_agents.models._shared.vendors import resolve


def _is_outage(error: ProviderError) -> bool:
    return not isinstance(error, Refusal)


class Failover(Middleware):
    """When a request fails, send it to each of ``models`` in turn. No tool runs again.

    The model that answers takes over until the agent finishes, and the next run starts with the
    agent's own again. At another provider the conversation is made `~Continuation.portable`, and
    ``Settings.extra`` is left out. A request that has delivered output is not sent again, as the
    reader would get that twice. If all fail, the first error is raised, and is retried as usual.
    A model that cannot take the request's files or settings is passed over, with a note on that
    error.

    :param when: Which errors to fail over on. It may be async. By default, all but a `Refusal`.
    """

    def __init__(
        self, *models: Model | str, when: Callable[[ProviderError], object] = _is_outage
    ) -> None:
        if not models:
            raise CompositionError("Failover() has no model to go to. Give it at least one.")
        check_callable("Failover(when=)", when, takes=["error"])
        self._models = [resolve(model) for model in models]
        self._when = when

    def describe(self) -> dict[str, list[str]]:
        return {"Failover": [origin(model) for model in self._models]}

    async def request(
        self, ctx: Context, request: Request, proceed: Callable[[Request], Awaitable[Reply]]
    ) -> Reply:
        if not has_history(ctx.stage):  # no model can stand in for a coding CLI or a remote agent
            return await proceed(request)
        errors: list[ProviderError] = []
        for model in [request.model, *(m for m in self._models if m is not request.model)]:
            try:
                return await proceed(self._adapt(request, model, ctx.stage.model))
            except ProviderError as error:
                if error.partial or not await call(self._when, error):
                    raise
                errors.append(error)
            except CompositionError as error:
                if not errors:
                    raise
                # This stand-in cannot take a file or a setting. The next one may, and the outage
                # may pass, so that stays the error.
                errors[0].add_note(f"{origin(model)} could not stand in: {error}")
        raise_first(errors)

    def _adapt(self, request: Request, model: Model, own: Model) -> Request:
        continuation, settings = request.continuation, request.settings
        # A stamp of some other provider stays, so that it is refused as it would be without us.
        ours = {each.provider for each in (own, request.model, *self._models)}
        if continuation.provider in ours - {model.provider}:
            continuation = continuation.portable()
        if model.provider != own.provider and any(model is other for other in self._models):
            settings = attrs.evolve(settings, extra={})
        return attrs.evolve(request, model=model, continuation=continuation, settings=settings)
