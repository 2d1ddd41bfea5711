"""What each coding CLI needs that a command is otherwise kept from: its key, and its own files.

A CLI gets the credentials of the provider that it is set to use, and no others. Which provider
that is, we read as the CLI would: from its arguments, its environment and the user's own settings.
A repository's settings have no say, or any repository could ask for any key.
"""

from __future__ import annotations

import fnmatch
import json
import os
import re
import tomllib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PurePath

import attrs

from trio_agents.coding._clis.fields import at


@attrs.frozen
class Place:
    """A file or a folder: the one that ``variable`` names, or else ``usual`` under ``HOME``."""

    usual: str
    variable: str = ""
    settings: str = ""
    """The names in it that must stay as they are. A missing one gets a placeholder."""

    def under(self, env: Mapping[str, str]) -> Path:
        return Path(env.get(self.variable) or Path(env.get("HOME") or Path.home(), self.usual))


@attrs.frozen
class Needs:
    variables: str = ""
    """Patterns for the names of its key and its settings in the environment."""
    writes: tuple[Place, ...] = ()
    reads: tuple[Place, ...] = ()

    def __or__(self, other: Needs) -> Needs:
        variables = f"{self.variables} {other.variables}"
        return Needs(variables, self.writes + other.writes, self.reads + other.reads)

    def environment(self) -> dict[str, str]:
        """The part of our environment that is this CLI's."""
        patterns = f"{self.variables} {_TO_CONNECT}".split()
        patterns += [place.variable for place in self.writes + self.reads]
        return {
            name: value
            for name, value in os.environ.items()
            if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
        }


_TO_CONNECT = "*_PROXY *_proxy SSL_CERT_FILE SSL_CERT_DIR NODE_EXTRA_CA_CERTS"

_AWS = Needs(
    "AWS_*",
    reads=(
        Place(".aws"),
        Place(".aws", "AWS_SHARED_CREDENTIALS_FILE"),
        Place(".aws", "AWS_WEB_IDENTITY_TOKEN_FILE"),
    ),
)
_GOOGLE_CLOUD = Needs(
    "GOOGLE_CLOUD_* GOOGLE_VERTEX_* GCLOUD_PROJECT CLOUD_ML_REGION VERTEX_* ANTHROPIC_VERTEX_*",
    reads=(
        Place(".config/gcloud", "CLOUDSDK_CONFIG"),
        Place(".config/gcloud", "GOOGLE_APPLICATION_CREDENTIALS"),
    ),
)
_AZURE = Needs(
    "AZURE_OPENAI_* AZURE_API_* AZURE_RESOURCE_NAME AZURE_CLIENT_* AZURE_TENANT_ID",
    reads=(Place(".azure", "AZURE_CONFIG_DIR"), Place(".azure", "AZURE_FEDERATED_TOKEN_FILE")),
)
# By a provider's name, or the start of it. Any other has a key that is named after it.
_PROVIDERS = {
    "anthropic": Needs("ANTHROPIC_API_KEY ANTHROPIC_*AUTH_TOKEN ANTHROPIC_BASE_URL"),
    "openai": Needs("OPENAI_API_KEY OPENAI_BASE_URL"),
    "google": Needs("GEMINI_API_KEY GOOGLE_API_KEY GOOGLE_GENERATIVE_AI_API_KEY"),
    "openrouter": Needs("OPENROUTER_API_KEY"),
    "amazon": _AWS,
    "google-vertex": _GOOGLE_CLOUD,
    "azure": _AZURE,
    "github": Needs("COPILOT_GITHUB_TOKEN GH_TOKEN GITHUB_TOKEN"),
    "huggingface": Needs("HF_TOKEN"),
    "vercel": Needs("AI_GATEWAY_API_KEY"),
    "cloudflare": Needs("CLOUDFLARE_API_KEY CLOUDFLARE_*_ID"),
    "moonshotai": Needs("MOONSHOT_API_KEY"),
}
_CLAUDES_CLOUDS = {
    "BEDROCK": _AWS | Needs("ANTHROPIC_BEDROCK_*"),
    "MANTLE": _AWS | Needs("ANTHROPIC_BEDROCK_*"),
    "ANTHROPIC_AWS": _AWS | Needs("ANTHROPIC_AWS_*"),
    "VERTEX": _GOOGLE_CLOUD,
    "ANTHROPIC_GOOGLE_CLOUD": _GOOGLE_CLOUD | Needs("ANTHROPIC_GOOGLE_CLOUD_*"),
    "FOUNDRY": _AZURE | Needs("ANTHROPIC_FOUNDRY_*"),
}

_EXTRAS = "settings.json skills commands agents"
_CLAUDE = Place(
    ".claude",
    "CLAUDE_CONFIG_DIR",
    f"{_EXTRAS} settings.local.json .claude.json hooks plugins rules output-styles",
)
_CODEX = Place(
    ".codex", "CODEX_HOME", "config.toml hooks.json .env hooks rules prompts plugins skills"
)
_PI = Place(
    ".pi/agent",
    "PI_CODING_AGENT_DIR",
    "settings.json models.json mcp.json trust.json extensions skills prompts",
)
_GEMINI = Place(".gemini", "", f"{_EXTRAS} trustedFolders.json hooks extensions policies")
_OPENCODE = Place(".config/opencode", "", ".gitignore")  # which it must find, or else make
_CLIS = {
    "claude": Needs(
        "CLAUDE_* ANTHROPIC_*MODEL ANTHROPIC_AUTH_TOKEN ANTHROPIC_CUSTOM_HEADERS",
        (_CLAUDE,),
        (Place(".claude.json"),),  # which names MCP servers
    ),
    "codex": Needs("CODEX_*", (_CODEX,)),
    "pi": Needs("PI_*", (_PI, Place(".pi/pi-acp"))),
    "acpx": Needs("ACPX_*", (Place(".acpx", "", "config.json"),)),
    "gemini": Needs(
        "GEMINI_* GOOGLE_API_KEY GOOGLE_GEMINI_* GOOGLE_GENAI_* GOOGLE_CLOUD_*", (_GEMINI,)
    ),
    "opencode": Needs(
        "OPENCODE_*",
        tuple(Place(f"{base}/opencode") for base in (".local/share", ".local/state", ".cache")),
        (_OPENCODE,),
    ),
    "copilot": _PROVIDERS["github"]
    | Needs("COPILOT_*", (Place(".copilot", "COPILOT_HOME", f"{_EXTRAS} mcp-config.json hooks"),)),
    "cursor": Needs("CURSOR_*"),
    "qwen": Needs("QWEN_* DASHSCOPE_API_KEY"),
    "kimi": Needs("KIMI_* MOONSHOT_API_KEY"),
}
_LAUNCHERS = re.compile(r"npx|bunx|uvx|node|bun|python[\d.]*")


def program_of(command: Sequence[str]) -> str:
    """The name of what a command runs, such as ``gemini-cli`` for ``npx @google/gemini-cli@1``."""
    program, *arguments = command
    if _LAUNCHERS.fullmatch(PurePath(program).name):
        program = next((word for word in arguments if not word.startswith("-")), program)
    return PurePath(program).name.partition("@")[0]


def needs_of(
    program: str, model: str | None, arguments: Sequence[str], env: Mapping[str, str]
) -> Needs:
    """An adapter such as ``codex-acp`` has its CLI's. A program that we do not know has none."""
    cli = program.partition("-")[0]
    needs = _CLIS.get(cli, Needs())
    words = " ".join(arguments)
    model = _last(r"--model[ =](\S+)", words) or model or ""
    provider = _last(r"--provider[ =](\S+)", words) or _last(r"^([^/]+)/", model)
    match cli:
        case "claude":
            return needs | _for_claude(words, env)
        case "codex":
            return needs | _for_codex(words, env)
        case "pi":
            folder = _PI.under(env)
            provider = provider or at(_load(folder / "settings.json"), "defaultProvider")
            definition = at(_load(folder / "models.json"), "providers", provider)
            return needs | _for_provider(provider) | _named_in(definition)
        case "opencode":  # whose settings may have comments, and so are only searched
            files = sorted(_OPENCODE.under(env).glob("*.json*"))
            text = "".join(str(_load(file, str)) for file in files)
            provider = provider or _last(r'"model"\s*:\s*"([^/"]+)/', text)
            return needs | _for_provider(provider) | _named_in(re.findall(r"{env:(\w+)}", text))
        case "gemini":
            settings = _load(_GEMINI.under(env) / "settings.json", str)
            if _is_on(env.get("GOOGLE_GENAI_USE_VERTEXAI")) or '"vertex-ai"' in str(settings):
                return needs | _GOOGLE_CLOUD
    return needs


def _for_claude(arguments: str, env: Mapping[str, str]) -> Needs:
    settings = _load(_CLAUDE.under(env) / "settings.json")
    needs = _named_in(at(settings, "apiKeyHelper"))
    for name, cloud in _CLAUDES_CLOUDS.items():
        switch = f"CLAUDE_CODE_USE_{name}"
        if _is_on(at(settings, "env", switch) or env.get(switch)) or switch in arguments:
            return needs | cloud
    return needs | _PROVIDERS["anthropic"]


def _for_codex(arguments: str, env: Mapping[str, str]) -> Needs:
    folder = _CODEX.under(env)
    settings = _load(folder / "config.toml", tomllib.loads)
    profile = _last(r"(?:--profile|(?<!\S)-p)[ =](\S+)", arguments) or at(settings, "profile")
    own_file = profile and _load(folder / f"{profile}.config.toml", tomllib.loads)
    layers = [own_file, at(settings, "profiles", profile), settings]
    chosen = [_last(r"model_provider\W+([\w-]+)", arguments)]
    chosen += [at(layer, "model_provider") for layer in layers]
    provider = next(filter(None, chosen), "openai")
    definitions = [at(layer, "model_providers", provider) for layer in layers]
    needs = _named_in([definitions, _last(r"env_key\W+(\w+)", arguments)])
    if any(at(definition, "requires_openai_auth") for definition in definitions):
        provider = "openai"
    return needs | _for_provider(provider)


def _for_provider(provider: object) -> Needs:
    if not isinstance(provider, str):  # the CLI chooses one by the keys that it finds
        usual = ("anthropic", "openai", "google", "openrouter")
        return Needs(" ".join(_PROVIDERS[name].variables for name in usual))
    words = re.findall(r"[a-z0-9]+", provider.lower())
    starts = [words[:length] for length in range(len(words), 0, -1)]
    for start in starts:
        if known := _PROVIDERS.get("-".join(start)):
            return known
    return Needs(" ".join(f"{'_'.join(start).upper()}_API_KEY" for start in starts))


def _named_in(setting: object) -> Needs:
    """Any variable that the user has named in a setting, as the place of a key."""
    return Needs(" ".join(re.findall(r"\w+", str(setting or ""))))


def _load(file: Path, parse: Callable[[str], object] = json.loads) -> object:
    try:
        return parse(file.read_text(encoding="utf-8"))
    except (OSError, ValueError):  # it is for the CLI to say what is wrong with its settings
        return None


def _last(pattern: str, text: str) -> str | None:
    return next(reversed(re.findall(pattern, text)), None)


def _is_on(value: object) -> bool:
    return str(value).lower() in ("1", "true", "yes", "on")
