"""Which of our secrets a CLI gets. All of them are invented."""

import os

import pytest

from trio_agents import CommandError
from trio_agents.coding import Acp

pytestmark = pytest.mark.usefixtures("no_keeper")

SECRETS = {
    "anthropic": "ANTHROPIC_API_KEY",
    "admin": "ANTHROPIC_ADMIN_KEY",
    "openai": "OPENAI_API_KEY",
    "groq": "GROQ_API_KEY",
    "aws": "AWS_SECRET_ACCESS_KEY",
    "azure": "AZURE_CLIENT_SECRET",
    "gateway": "OUR_GATEWAY_TOKEN",
    "github": "GITHUB_TOKEN",
    "database": "DATABASE_URL",
}
SHOW = "echo " + " ".join(f"${{{name}:+{word}}}" for word, name in SECRETS.items())
GATEWAY = '[model_providers.ours]\nenv_key = "OUR_GATEWAY_TOKEN"\n'


@pytest.fixture(autouse=True)
def secrets(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in [name for name in os.environ if name.startswith(("CLAUDE_", "CODEX_", "PI_"))]:
        monkeypatch.delenv(name)
    for name in SECRETS.values():
        monkeypatch.setenv(name, "sk-invented-0123456789")
    monkeypatch.setenv("DATABASE_URL", "postgres://ann:invented@localhost/shop")
    monkeypatch.setenv("TOKENIZER_NAME", "cl100k_base")


@pytest.mark.parametrize(
    ("cli", "options", "files", "kept"),
    [
        ("claude", {}, {}, "anthropic"),
        ("claude", {}, {".claude/settings.json": "{broken"}, "anthropic"),
        ("claude", {}, {".claude/settings.json": '{"env":{"CLAUDE_CODE_USE_BEDROCK":1}}'}, "aws"),
        ("claude", {}, {".claude/settings.json": '{"env":{"CLAUDE_CODE_USE_FOUNDRY":1}}'}, "azure"),
        ("codex", {}, {".codex/config.toml": GATEWAY}, "openai"),
        ("codex", {}, {".codex/config.toml": f'model_provider = "ours"\n{GATEWAY}'}, "gateway"),
        ("codex", {}, {"repo/.codex/config.toml": f'model_provider = "ours"\n{GATEWAY}'}, "openai"),
        (
            "codex",
            {"extra_args": ["-p", "work"]},
            {".codex/config.toml": f'{GATEWAY}[profiles.work]\nmodel_provider = "ours"'},
            "gateway",
        ),
        ("codex", {"extra_args": ["-c", 'model_provider="amazon-bedrock"']}, {}, "aws"),
        ("pi", {}, {}, "anthropic openai"),
        ("pi", {"model": "groq/small"}, {}, "groq"),
        ("pi", {"extra_args": ["--provider", "amazon-bedrock"]}, {}, "aws"),
        ("pi", {}, {".pi/agent/settings.json": '{"defaultProvider": "groq"}'}, "groq"),
        (
            "pi",
            {"model": "ours/small"},
            {".pi/agent/models.json": '{"providers": {"ours": {"apiKey": "$OUR_GATEWAY_TOKEN"}}}'},
            "gateway",
        ),
        ("acpx", {"agent": "claude-agent-acp"}, {}, "anthropic"),
        ("acpx", {"agent": "copilot"}, {}, "github"),
        ("acpx", {"agent": "opencode"}, {}, "anthropic openai"),
        (
            "acpx",
            {"agent": "opencode"},
            {".config/opencode/opencode.jsonc": '{"model": "groq/small"} // mine'},
            "groq",
        ),
        ("acpx", {"agent": "unknown", "model": "groq/small"}, {}, ""),
    ],
)
async def test_a_cli_keeps_only_its_providers_secrets(fakes, tmp_path, cli, options, files, kept):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    fake = fakes[cli]
    await fake.agent([f"{SHOW} $TOKENIZER_NAME > seen", *fake.answer("OK")], **options)("Go")
    assert (tmp_path / "repo/seen").read_text().split() == [*kept.split(), "cl100k_base"]


async def test_a_cli_that_lacks_its_key_is_told_of_env(tmp_path):
    agent = Acp("coder", ["sh", "-c", f"{SHOW} > seen; echo No API key >&2; exit 1"], cwd=tmp_path)
    with pytest.raises(CommandError, match="Pass env="):
        await agent("Go")
    assert (tmp_path / "seen").read_text().split() == []
    with pytest.raises(CommandError):
        await agent.replace(env=os.environ)("Go")
    assert (tmp_path / "seen").read_text().split() == list(SECRETS)


async def test_git_keeps_its_settings_from_the_environment_but_for_secrets(claude, monkeypatch):
    settings = {
        "init.defaultBranch": "trunk",
        "http.extraHeader": "Authorization: Bearer invented",
        "url.https://ann:invented@localhost/.insteadOf": "ours:",
        "remote.origin.url": "https://ann:invented@localhost/shop",
    }
    monkeypatch.setenv("GIT_CONFIG_COUNT", str(len(settings)))
    for number, (key, value) in enumerate(settings.items()):
        monkeypatch.setenv(f"GIT_CONFIG_KEY_{number}", key)
        monkeypatch.setenv(f"GIT_CONFIG_VALUE_{number}", value)
    await claude.agent(["git config --list > seen", *claude.answer("OK")])("Go")
    seen = (claude.folder / "repo/seen").read_text()
    assert "init.defaultbranch=trunk" in seen
    assert "invented" not in seen
