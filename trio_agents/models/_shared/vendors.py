"""Where each provider is, and which variable holds its key."""

from __future__ import annotations

import os

import attrs
import httpx2

from trio_agents._data.errors import CompositionError
from trio_agents.models._shared import clouds

AUTH_TOKEN = "ANTHROPIC_AUTH_TOKEN"


@attrs.frozen(eq=False, repr=False)
class Vendor:
    name: str
    protocol: str
    url: str
    key_variables: tuple[str, ...] = ()
    url_variable: str | None = None


_OPENAI = ("https://api.openai.com/v1", ("OPENAI_API_KEY",), "OPENAI_BASE_URL")

VENDORS = {
    vendor.name: vendor
    for vendor in [
        Vendor("openai", "responses", *_OPENAI),
        Vendor("openai-chat", "chat", *_OPENAI),
        Vendor(
            "anthropic",
            "anthropic",
            "https://api.anthropic.com",
            ("ANTHROPIC_API_KEY",),
            "ANTHROPIC_BASE_URL",
        ),
        Vendor(
            "gemini",
            "gemini",
            "https://generativelanguage.googleapis.com",
            ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
            "GOOGLE_GEMINI_BASE_URL",
        ),
        Vendor("ollama", "chat", "http://localhost:11434/v1", (), "OLLAMA_BASE_URL"),
        Vendor("openrouter", "chat", "https://openrouter.ai/api/v1", ("OPENROUTER_API_KEY",)),
        Vendor("deepseek", "chat", "https://api.deepseek.com", ("DEEPSEEK_API_KEY",)),
        Vendor("groq", "chat", "https://api.groq.com/openai/v1", ("GROQ_API_KEY",)),
        Vendor("mistral", "chat", "https://api.mistral.ai/v1", ("MISTRAL_API_KEY",)),
    ]
}
_BY_HOST = {httpx2.URL(vendor.url).netloc: vendor for vendor in VENDORS.values()}


@attrs.frozen(eq=False, repr=False)
class Endpoint:
    """A model's ``base_url`` and ``provider``, worked out."""

    url: httpx2.URL
    provider: str
    vendor: str | None
    """Who is known to be there."""
    key_variables: tuple[str, ...]
    needs_key: bool

    @property
    def is_vertex(self) -> bool:
        """Whether it has Vertex AI's paths. A gateway that only bears the name does not."""
        return self.vendor == "vertex" and "/locations/" in self.url.path

    def at(self, path: str) -> httpx2.URL:
        """The URL of ``path`` below this one. Both keep their queries."""
        base, _, query = self.url.raw_path.decode().partition("?")
        path = base.rstrip("/") + path + (f"{'&' if '?' in path else '?'}{query}" if query else "")
        return self.url.copy_with(raw_path=path.encode())


def locate(default: Vendor, name: str, base_url: str | None, provider: str | None) -> Endpoint:
    """Where the model ``name`` is, for a class whose own vendor is ``default``."""
    named = VENDORS.get(provider or "")
    if provider in clouds.CLOUDS:
        url = base_url or clouds.default_url(provider, default.protocol, name)
        keys = clouds.key_variables(provider, default.protocol)
        named = Vendor(provider, default.protocol, str(_parse(url)), keys)
    vendor = named or default
    if base_url is None and vendor.protocol != default.protocol and vendor.url != default.url:
        raise CompositionError(
            f"provider={provider!r} speaks another protocol by default. "
            f'Give its base_url= for this one, or use the model string "{provider}:<name>".'
        )
    is_default = base_url is None
    if base_url is None:
        base_url = os.environ.get(vendor.url_variable or "") or vendor.url
    address = _parse(base_url)
    stamp = vendor.name
    if _address(address) != _address(httpx2.URL(vendor.url)):
        stamp += f"@{_address(address)}"

    # A vendor's host, or a cloud's, gets its own key and no other, whichever class points at it.
    if owner := _BY_HOST.get(address.netloc):
        there: str | None = owner.name
        keys = owner.key_variables
        needs_key = bool(keys)
    elif there := clouds.cloud_at(address.host.rstrip(".")):
        keys = clouds.key_variables(there, default.protocol)
        needs_key = is_default and provider == there
    else:
        # As in the vendors' SDKs, a gateway gets the usual key, unless it is named as someone else.
        there = named.name if named else None
        keys = vendor.key_variables if named or provider is None else ()
        needs_key = False
    if is_default and keys == VENDORS["anthropic"].key_variables:
        # This one is set together with ANTHROPIC_BASE_URL, and is often another company's.
        keys = (*keys, AUTH_TOKEN)
    return Endpoint(address, provider or stamp, there, keys, needs_key)


def _parse(base_url: str) -> httpx2.URL:
    try:
        url = httpx2.URL(base_url.strip())
        if url.scheme in ("http", "https") and url.host and 0 <= (url.port or 0) < 2**16:
            return url.copy_with(fragment=None)
    except (httpx2.InvalidURL, AttributeError, ValueError):
        pass
    # The value is not shown, since it may hold a password, or be a key in the wrong place.
    raise CompositionError(
        "base_url must be a string that starts with http:// or https:// and names a host, "
        'such as "http://localhost:8000/v1".'
    )


def _address(url: httpx2.URL) -> str:
    return url.netloc.decode() + url.path.rstrip("/")
