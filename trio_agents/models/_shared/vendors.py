"""Where each provider is, and which key it gets.

Azure, Vertex AI and Bedrock serve other companies' models, in the protocols that we already have,
at addresses that differ by account. The variables are those of the vendors' own SDKs.
"""

from __future__ import annotations

import importlib
import os
import re
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias, cast

import attrs
import httpx2

from trio_agents._http.server import parse_url
from trio_agents._values.callbacks import call
from trio_agents._values.errors import CompositionError
from trio_agents._values.requests import Model
from trio_agents.models._shared.failures import unsent
from trio_agents.models._shared.families import family_of

AUTH_TOKEN = "ANTHROPIC_AUTH_TOKEN"


@attrs.frozen(eq=False, repr=False, slots=False)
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
    """Who is known to be there. OpenAI is ``"openai"`` in both of its protocols."""
    key_variables: tuple[str, ...]
    needs_key: bool

    @property
    def is_vertex(self) -> bool:
        """Whether it has Vertex AI's paths. A gateway that only bears the name does not."""
        return self.vendor == "vertex" and "/locations/" in self.url.path


def locate(default: Vendor, name: str, base_url: str | None, provider: str | None) -> Endpoint:
    """Where the model ``name`` is, for a class whose own vendor is ``default``.

    A key from the environment goes only to its vendor's host, or to an address from the
    environment. Any other address may be anyone's, whatever ``provider`` calls it.
    """
    named = VENDORS.get(provider or "")
    if provider in CLOUDS:
        url = base_url or _cloud_url(provider, default.protocol, name)
        named = Vendor(provider, default.protocol, url, _cloud_keys(provider, default.protocol))
    vendor = named or default
    if base_url is None and vendor.protocol != default.protocol and vendor.url != default.url:
        raise CompositionError(
            f"provider={provider!r} speaks another protocol by default. "
            f'Give its base_url= for this one, or use the model string "{provider}:<name>".'
        )
    from_environment = _variable(vendor.url_variable or "")
    address = _parse((from_environment or vendor.url) if base_url is None else base_url)
    is_default = not base_url or base_url.strip().rstrip("/") == from_environment.rstrip("/")
    if found := FULL_NAME.match(name):
        address = address.copy_with(path=FULL_NAME.sub(found[0], address.path + "/").rstrip("/"))
    stamp = vendor.name
    if _address(address) != _address(_parse(vendor.url)):
        stamp += f"@{_address(address)}"

    # A vendor's host, or a cloud's, gets its own key and no other, whichever class points at it.
    is_secure = is_default or address.scheme == "https"
    if owner := _BY_HOST.get(address.netloc):
        there: str | None = owner.name
        keys = owner.key_variables if is_secure else ()
        needs_key = bool(keys)
    elif there := _cloud_at(address.host.rstrip(".")):
        keys = _cloud_keys(there, default.protocol) if is_secure else ()
        needs_key = is_default and provider == there
    else:
        there = named.name if named else None
        keys = vendor.key_variables if is_default and (named or provider is None) else ()
        needs_key = False
    if is_default and keys == VENDORS["anthropic"].key_variables:
        # This one is set together with ANTHROPIC_BASE_URL, and is often another company's.
        keys = (*keys, AUTH_TOKEN)
    there = "openai" if there == "openai-chat" else there
    return Endpoint(address, provider or stamp, there, keys, needs_key)


def _parse(base_url: str) -> httpx2.URL:
    if isinstance(base_url, str) and (url := parse_url(base_url.strip())):
        return url.copy_with(fragment=None)
    # The value is not shown, since it may hold a password, or be a key in the wrong place.
    raise CompositionError(
        "base_url must be a string that starts with http:// or https:// and names a host, "
        'such as "http://localhost:8000/v1".'
    )


def _address(url: httpx2.URL) -> str:
    return url.netloc.decode() + url.path.rstrip("/")


@attrs.frozen(eq=False, repr=False, slots=False)
class Cloud:
    protocol: str
    """That of its models, Claude aside."""
    key_variable: str
    hosts: str
    """Exactly its own: customers choose names below these domains too, for buckets and the like."""


_AZURE = r".+\.(openai|ai|cognitive|cognitiveservices)\.(azure|microsoft)\.(com|us|cn)"
_VERTEX = r"([\w-]+-)?aiplatform(\.[\w-]+\.rep|\.mtls)?\.googleapis\.com"
# A region starts with two letters. A bucket's host has "s3-us-west-2" in that place.
_AWS = r"(.+\.)?bedrock[\w-]*\.[a-z]{2}(-[a-z]+)+-\d+(\.vpce)?\.(api\.aws|amazonaws\.com(\.cn)?)"
CLOUDS = {
    "azure": Cloud("responses", "AZURE_OPENAI_API_KEY", _AZURE),
    "vertex": Cloud("gemini", "GOOGLE_OAUTH_ACCESS_TOKEN", _VERTEX),
    "bedrock": Cloud("responses", "AWS_BEARER_TOKEN_BEDROCK", _AWS),
}
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9-]*")
_PROJECT = re.compile(r"[A-Za-z0-9][A-Za-z0-9.:-]*")
FULL_NAME = re.compile(f"projects/({_PROJECT.pattern})/locations/({_NAME.pattern})/")
"""The start of a model's name at Vertex AI, if that says where it is."""


def _cloud_at(host: str) -> str | None:
    return next((name for name, cloud in CLOUDS.items() if re.fullmatch(cloud.hosts, host)), None)


def _cloud_keys(cloud: str, protocol: str) -> tuple[str, ...]:
    if (cloud, protocol) == ("azure", "anthropic"):
        return ("ANTHROPIC_FOUNDRY_API_KEY",)
    return (CLOUDS[cloud].key_variable,)


def _cloud_url(cloud: str, protocol: str, name: str) -> str:
    """The ``base_url`` that the environment describes."""
    match cloud, protocol:
        case "azure", "responses" | "chat":
            endpoint = _required("AZURE_OPENAI_ENDPOINT").rstrip("/")
            return endpoint.removesuffix("/v1").removesuffix("/openai") + "/openai/v1"
        case "azure", "anthropic":
            if url := _variable("ANTHROPIC_FOUNDRY_BASE_URL"):
                return url
            resource = _required("ANTHROPIC_FOUNDRY_RESOURCE", form=_NAME)
            return f"https://{resource}.services.ai.azure.com/anthropic"
        case "vertex", "gemini" | "anthropic":
            return _vertex_url(protocol, name)
        case "bedrock", "responses" | "chat" | "anthropic":
            return _bedrock_url(protocol, name)
    raise CompositionError(
        f'provider={cloud!r} does not speak this protocol. Use the model string "{cloud}:<name>".'
    )


def _vertex_url(protocol: str, name: str) -> str:
    projects, locations = ["GOOGLE_CLOUD_PROJECT"], ["GOOGLE_CLOUD_LOCATION"]
    server = _variable("GOOGLE_VERTEX_BASE_URL")
    if protocol == "anthropic":
        projects.insert(0, "ANTHROPIC_VERTEX_PROJECT_ID")
        locations.insert(0, "CLOUD_ML_REGION")
        server = _variable("ANTHROPIC_VERTEX_BASE_URL") or server
    if found := FULL_NAME.match(name):
        project, location = found.groups()
    else:
        project = _required(*projects, form=_PROJECT)
        location = _required(*locations, form=_NAME) if any(map(_variable, locations)) else "global"
    hosts = {"global": "aiplatform", "us": "aiplatform.us.rep", "eu": "aiplatform.eu.rep"}
    host = hosts.get(location, f"{location}-aiplatform")
    server = server.rstrip("/").removesuffix("/v1") or f"https://{host}.googleapis.com"
    return f"{server}/v1/projects/{project}/locations/{location}"


def _bedrock_url(protocol: str, name: str) -> str:
    if protocol == "anthropic":
        variable, path = "ANTHROPIC_BEDROCK_MANTLE_BASE_URL", "/anthropic"
    else:
        variable, path = "AWS_BEDROCK_BASE_URL", family_of(name).bedrock_path
    if url := _variable(variable):
        return url
    region = _required("AWS_REGION", "AWS_DEFAULT_REGION", form=_NAME)
    return f"https://bedrock-mantle.{region}.api.aws{path}"


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _required(*names: str, form: re.Pattern[str] | None = None) -> str:
    for name in names:
        if value := _variable(name):
            # It becomes part of an address, where a slash or a dot could send the key elsewhere.
            if form is not None and not form.fullmatch(value):
                raise CompositionError(f"{name} must be a plain name, and not an address.")
            return value
    raise CompositionError(
        f"Set {' or '.join(names)} to say where the model is, or give it a base_url=."
    )


KeySource: TypeAlias = str | Callable[[], Awaitable[str]] | None


@attrs.frozen(repr=False)
class Key:
    text: str
    is_token: bool = False
    """It goes after the word "Bearer", even where the protocol has a header for keys."""

    def headers(self, name: str | None) -> dict[str, str]:
        """The header that carries it, given the protocol's own if there is one."""
        if not self.text:
            return {}
        if name is None or self.is_token:
            return {"authorization": f"Bearer {self.text}"}
        return {name: self.text}


async def find_key(given: KeySource, endpoint: Endpoint, model: str) -> Key:
    source = "api_key="
    if given is None:
        source = next(filter(_variable, endpoint.key_variables), "")
        text = _variable(source)
        if endpoint.needs_key and not text:
            raise unsent(f"{model} needs a key. {how_to_give_a_key(endpoint)}")
    elif isinstance(given, str):
        text = given
    else:
        text = await _ask(given)
    is_token = source == AUTH_TOKEN or endpoint.is_vertex or endpoint.vendor == "bedrock"
    if endpoint.vendor == "azure":  # it takes keys, and Entra's tokens, which are JWTs
        is_token = callable(given) or text.lstrip().startswith("eyJ")
    return read_key(source, text, is_token)


def read_key(source: str, text: str, is_token: bool = False) -> Key:
    text = text.strip()
    if not (text.isascii() and text.isprintable()):
        raise unsent(
            f"The key in {source} has a line break or a non-ASCII character. Copy it again."
        )
    return Key(text, is_token)


def how_to_give_a_key(endpoint: Endpoint) -> str:
    if not endpoint.key_variables:
        return "Pass api_key=. A key from the environment goes only to its own vendor."
    return f"Set {' or '.join(endpoint.key_variables)}, or pass api_key=."


async def _ask(function: Callable[[], Awaitable[str]]) -> str:
    try:
        text = await call(function)
    except Exception as error:
        raise unsent(f"The api_key= function raised {type(error).__name__}.") from error
    if not isinstance(text, str):
        raise unsent(f"The api_key= function must return a string; got {type(text).__name__}.")
    return text


# Model strings, such as ``"anthropic:claude-sonnet-5-6"``.


CLASSES = {
    "responses": ("OpenAI", "_openai.request"),
    "chat": ("OpenAIChat", "_openai.chat_request"),
    "anthropic": ("Anthropic", "_anthropic.request"),
    "gemini": ("Gemini", "_gemini.request"),
}
"""For each protocol, the class that speaks it, and its module."""
PROTOCOLS = {name: protocol for protocol, (name, _) in CLASSES.items()}


def class_of(protocol: str) -> Any:
    """The class that speaks ``protocol``, which is imported only now."""
    name, module = CLASSES[protocol]
    return getattr(importlib.import_module(f"trio_agents.models.{module}"), name)


def resolve(model: str | Model) -> Model:
    """The model that a string names, or the model itself."""
    prefixes = ", ".join([*VENDORS, *CLOUDS])
    if isinstance(model, str):
        prefix, _, name = model.partition(":")
        if prefix not in VENDORS | CLOUDS or not name.strip():
            raise CompositionError(
                f'{model!r} is not a model string. Write "<prefix>:<name>", where the prefix is '
                f"one of {prefixes}; or pass a model, such as OpenAIChat(name, base_url=...)."
            )
        is_claude = prefix in CLOUDS and "claude" in FULL_NAME.sub("", name).lower()
        cls = class_of("anthropic" if is_claude else (VENDORS | CLOUDS)[prefix].protocol)
        return cast(Model, cls(name.strip(), provider=None if prefix == cls._VENDOR else prefix))
    if isinstance(model, type) or not (
        isinstance(getattr(model, "provider", None), str)
        and isinstance(getattr(model, "name", None), str)
        and callable(getattr(model, "respond", None))
    ):
        found = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
        raise CompositionError(
            f"A model is an object with provider, name and respond(), or a string "
            f'"<prefix>:<name>" where the prefix is one of {prefixes}; got {found}.'
        )
    return model
