"""Putting a price on each request, and guessing at one before it is sent."""

from __future__ import annotations

import contextlib
import functools
import re
import threading
from collections.abc import Awaitable, Iterable, Mapping
from decimal import Decimal
from typing import Any

import attrs
import trio

from trio_agents import CompositionError, Context, Reply, Request, Usage
from trio_agents._values.files import File, kind_of
from trio_agents._values.requests import CaughtCall, Delta, Emit, Model, Respond, origin
from trio_agents._values.wording import transcribe
from trio_agents.models._shared.attachments import files_in, size_of
from trio_agents.models._shared.base import HTTPModel, Innards

# Our names for providers, where genai-prices has another.
_PROVIDER_IDS = {"openai-chat": "openai", "gemini": "google", "vertex": "google", "bedrock": "aws"}
_OVERRIDE_KEYS = (
    "input_mtok",
    "output_mtok",
    "cache_read_mtok",
    "cache_write_mtok",
    "cache_write_1h_mtok",
    "input_audio_mtok",
    "cache_audio_read_mtok",
    "web_searches_kcount",
)
_BATCH_SHARE = Decimal("0.5")  # for an override; it is so at every provider that has batches
# What tokens cost at another speed or tier, for the models that the list has no such price for.
_SHARES = {
    ("anthropic", "fast"): Decimal(2),
    ("google", "fast"): Decimal(2),
    ("google", "priority"): Decimal("1.8"),
    ("google", "flex"): Decimal("0.5"),
}
# A provider's stamp may have a port in it, and a model's name a colon.
_ORIGIN = re.compile(r"(?P<provider>[^:@]+(@[^:]*(:\d+(/[^:]*)?)?)?):(?P<name>.+)")
BATCHED = {"processing": "batch"}
"""The `Reply.billed` of a request in a job."""
_TEXT_BYTES = 3  # in a token. English has about 4, and code and other languages have fewer
_MEDIA_BYTES = {"audio": 500, "video": 400, "pdf": 20, "office": 20}
_IMAGE_TOKENS = 1600
_URL_TOKENS = 20_000
_LOADING = threading.Lock()
_is_loaded = False


@attrs.frozen
class PriceList:
    """The list of genai-prices, with the user's own rates ahead of it."""

    overrides: Mapping[str, Mapping[str, Decimal]]

    async def around(self, ctx: Context, proceed: Respond, request: Request, emit: Emit) -> Reply:
        """Price all that comes back. Under a budget, raise if a reply cannot be priced."""
        model = request.model
        budgets = ctx.sending.cost_budgets
        if not _is_loaded:
            await trio.to_thread.run_sync(_load)
        is_told = not isinstance(model, HTTPModel) or Innards(model).endpoint.vendor == "openrouter"
        if budgets and not is_told and self.cost(model, Usage()) is None:
            raise CompositionError(_no_price(model))

        def price_deltas(delta: Delta) -> Awaitable[None]:
            if isinstance(delta, Usage):  # which is what counts if the request is cut short
                delta = self._with_cost(model, delta, None)
            return emit(delta)

        reply = await self.on_arrival(proceed, request, price_deltas)
        if budgets and (reply.usage is None or reply.usage.cost is None):
            if reply.usage is not None:
                await emit(reply.usage)
            # The money is spent. As an overrun, this is not tried again.
            raise budgets[0].overrun(_no_price(model) if reply.usage else _no_counts(model))
        return reply

    async def on_arrival(self, proceed: Respond, request: Request, emit: Emit) -> Reply:
        try:
            return self.priced(request.model, await proceed(request, emit))
        except CaughtCall as caught:  # the agent goes on with its reply, and counts that
            caught.reply = caught.reply and self.priced(request.model, caught.reply)
            raise

    def priced(self, model: Model, reply: Reply) -> Reply:
        if reply.usage is None or reply.usage.cost is not None:
            return reply
        return attrs.evolve(reply, usage=self._with_cost(model, reply.usage, reply))

    def _with_cost(self, model: Model, usage: Usage, reply: Reply | None) -> Usage:
        if usage.cost is not None:
            return usage
        cost = self.cost(model, usage, reply)
        return attrs.evolve(usage, cost=cost, unpriced_requests=int(cost is None))

    def cost(self, model: Model, usage: Usage, reply: Reply | None = None) -> Decimal | None:
        import genai_prices.types

        candidates = _candidates(model, reply)
        names = [origin(model), model.name]
        names += [key for each, name in candidates for key in (f"{each}:{name}", name)]
        rates = next(filter(None, map(self.overrides.get, names)), None)
        if rates is None and candidates[0][0] == "local":
            return Decimal(0)
        extras = dict(reply.billed if reply else {})
        context: dict[str, str]
        context = {key: extras.pop(key) for key in ("service_tier", "speed") if key in extras}
        batch = extras.pop("processing", None)
        if audio := extras.get("input_audio_tokens"):
            # genai-prices must be told how much of the audio was cached, even if none was.
            least = max(0, audio + usage.cached_tokens - usage.input_tokens)
            extras.setdefault("cache_audio_read_tokens", least)
        try:
            counts = genai_prices.Usage(
                input_tokens=usage.input_tokens,
                output_tokens=usage.output_tokens,
                cache_read_tokens=usage.cached_tokens,
                cache_write_tokens=usage.cache_write_tokens,
                **extras,
            )
            if rates is not None:
                cost = genai_prices.types.ModelPrice(**rates).calc_price(counts)["total_price"]
                return cost * _BATCH_SHARE if batch else cost
            for provider, name in candidates:
                with contextlib.suppress(LookupError):  # no such provider, or model
                    id = _provider_id(model, provider)
                    return _listed(counts, id, name, BATCHED if batch else context)
        except (LookupError, ValueError):  # counts that contradict each other
            pass
        return None


def _candidates(model: Model, reply: Reply | None) -> list[tuple[str, str]]:
    """Each provider and name that a reply may be priced under, the likeliest first.

    A model of the user's may forward to another, and a deployment's name says nothing.
    """
    found = [(model.provider, model.name)]
    if reply is not None:
        maker = reply.message.origin
        if maker != origin(model) and (parts := _ORIGIN.fullmatch(maker or "")):
            found.insert(0, (parts["provider"], parts["name"]))
        if reply.model:
            found.append((found[0][0], reply.model))
    return found


def _listed(counts: Any, provider: str, name: str, context: dict[str, str]) -> Decimal:
    import genai_prices

    name = name.rpartition("models/")[2] if provider == "google" else name
    look_up = functools.partial(genai_prices.calc_price, counts, name, provider_id=provider)
    price = look_up(price_context=context)
    shares = [_SHARES[key] for word in context.values() if (key := (provider, word)) in _SHARES]
    if shares and price.total_price == look_up().total_price:
        return price.total_price + (shares[0] - 1) * (price.input_price + price.output_price)
    return price.total_price


def _load() -> None:
    global _is_loaded
    with _LOADING:
        import genai_prices

        # Most of the time goes on the first use, not on the import.
        genai_prices.calc_price(genai_prices.Usage(input_tokens=1), "gpt-4o", provider_id="openai")
        _is_loaded = True


def _provider_id(model: Model, provider: str) -> str:
    """Raises `LookupError` for an unknown provider, where genai-prices would take a near name."""
    endpoint = Innards(model).endpoint if isinstance(model, HTTPModel) else None
    if endpoint is not None and endpoint.vendor is not None:
        return _find_provider(endpoint.vendor, "")
    name, _, address = provider.partition("@")
    url = f"https://{address}" if endpoint is None else str(endpoint.url)
    return _find_provider(name, url)


@functools.lru_cache(maxsize=256)
def _find_provider(name: str, url: str) -> str:
    from genai_prices.data_snapshot import get_snapshot

    providers = get_snapshot().providers
    for provider in providers:
        if url and re.match(provider.api_pattern, url):
            return provider.id
    id = _PROVIDER_IDS.get(name, name)
    if not any(provider.id == id for provider in providers):
        raise LookupError(name)
    return id


def checked_rates(name: str, given: object) -> dict[str, Decimal]:
    what = f"Prices(overrides=) for {name!r}"
    if not isinstance(given, Mapping) or not {"input_mtok", "output_mtok"} <= given.keys():
        raise CompositionError(
            f'{what} must be a dict such as {{"input_mtok": 0.2, "output_mtok": 0.8}}, '
            "in dollars for a million tokens."
        )
    rates = {}
    for key, value in given.items():
        if key not in _OVERRIDE_KEYS:
            raise CompositionError(f"{what} has {key!r}. Use {', '.join(_OVERRIDE_KEYS)}.")
        try:
            rates[key] = Decimal(str(value))
            is_price = rates[key].is_finite() and rates[key] >= 0
        except ArithmeticError:
            is_price = False
        if not is_price:
            raise CompositionError(f"{what} needs a number, 0 or more, for {key}; got {value!r}.")
    # genai-prices wants a price for the whole of which another is a part.
    if "cache_write_1h_mtok" in rates:
        rates.setdefault("cache_write_mtok", rates["input_mtok"])
    if "cache_audio_read_mtok" in rates:
        rates.setdefault("cache_read_mtok", rates["input_mtok"])
        rates.setdefault("input_audio_mtok", rates["input_mtok"])
    if {"cache_read_mtok", "input_audio_mtok"} <= rates.keys():
        rates.setdefault("cache_audio_read_mtok", rates["cache_read_mtok"])
    return rates


def _no_price(model: Model) -> str:
    return (
        f"There is no price for {origin(model)}, so Budget(cost=) cannot hold it. Upgrade "
        f'genai-prices, or give Prices({{"{model.name}": '
        '{"input_mtok": ..., "output_mtok": ...}}).'
    )


def _no_counts(model: Model) -> str:
    return (
        f"{origin(model)} did not say how many tokens it used, so Budget(cost=) cannot hold it. "
        "Use Budget(requests=) with this server."
    )


def estimate(request: Request, sources: Iterable[File], *, media: bool = True) -> int:
    """A guess at the input tokens of ``request``, which errs on the high side.

    For text it is not out by half. For ``media`` it may be a hundredfold, as for a scan.
    """
    messages = request.continuation.messages
    text = f"{request.instructions}{request.tools}{request.output}"
    text += "".join(map(transcribe, messages))  # which has the text files in it
    files = [*sources, *(file for file in files_in(messages) if file.text is None)]
    if not media:
        files = [file for file in files if size_of(file) and file.media_type.startswith("text/")]
    return len(text.encode(errors="replace")) // _TEXT_BYTES + sum(map(_file_tokens, files))


def _file_tokens(file: File) -> int:
    kind, size = kind_of(file.media_type), size_of(file)
    if kind == "image":
        return _IMAGE_TOKENS
    if file.url is not None and not size:
        return _URL_TOKENS
    if kind == "other":
        return size // _TEXT_BYTES
    return max(size // _MEDIA_BYTES[kind], _IMAGE_TOKENS)
