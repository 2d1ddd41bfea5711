import ast
import importlib
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

import trio_agents

TESTS = Path(__file__).parent
PACKAGE = Path(trio_agents.__file__).parent
EDGES = [
    "a2a",
    "aio",
    "coding",
    "display",
    "local",
    "mcp",
    "middleware",
    "otel",
    "store",
    "temporal",
    "testing",
    "web",
]
PUBLIC = {
    "": """
        Agent AgentResult AgentSession Context Middleware Parallel Result RunOptions Session
        Skill Stage Tool
        fallback first_of forum parallel search_tools stage team tool toolset
        Budget Continuation Decision File PendingCall Reply Request Settings Snapshot ToolCall Usage
        Event StageStarted StageFinished RequestStarted RequestFinished Retrying Token Reasoning
        ToolCallDelta ToolStarted ToolFinished Progress Completed Failed Paused
        Partial OutputRejected
        AgentError AllFailed BudgetExceeded CommandError CompositionError ContextOverflow
        ContinuationError IncompleteResponse OutputError ProviderError Refusal RunPaused ToolError
    """,
    "a2a": "connect serve",
    "aio": "call enter run session wrap",
    "coding": "Acp Acpx ClaudeCode Codex Patch Pi Worktree shell_tool workspace worktree",
    "display": "chat progress show",
    "local": "DEFAULT serve",
    "mcp": "Server connect server",
    "messages": """
        Message SystemMessage UserMessage AssistantMessage ToolMessage
        Citation File Opaque Text Thinking ToolCall ToolResult
    """,
    "middleware": """
        Audit Batch Blocked Compaction Failover Guard Job Prices RequestLimit
        open_batch open_sources
    """,
    "models": """
        Anthropic Gemini OpenAI OpenAIChat Limits
        Model Request Reply ToolSpec Delta TextDelta ReasoningDelta CallDelta
    """,
    "otel": "Tracing",
    "processes": "Command CommandResult Sandbox open_command run_command",
    "store": "Bound Busy DatabaseFault LeaseLost Status Stopped Store",
    "temporal": "activity",
    "testing": "ScriptedModel override recording",
    "votes": "best majority median weighted",
    "web": "Chat EventStream page_tool redact",
}


def folder_of(path):
    return path.relative_to(PACKAGE).with_suffix("").parts[0]


def modules(*words):
    """Each module's folder, path and tree. Parsing is slow, so ``words`` can narrow them down."""
    for path in PACKAGE.rglob("*.py"):
        text = path.read_text()
        if not words or any(word in text for word in words):
            yield folder_of(path), path, ast.parse(text)


def test_imports_point_one_way():
    """The contracts are in pyproject.toml."""
    code = "from importlinter.cli import lint_imports_command as main; main()"
    result = subprocess.run(
        [sys.executable, "-c", code, "--no-cache"], cwd=TESTS.parent, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_no_package_touches_the_underscore_names_of_another():
    owners, uses, in_text = defaultdict(set), [], set()
    for folder, path, tree in modules():
        for node in ast.walk(tree):
            match node:
                case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                    owners[name].add(folder)
                case ast.Name(name, ast.Store()) | ast.Attribute(
                    ast.Name("self"), name, ast.Store()
                ):
                    owners[name].add(folder)
                case ast.Attribute(_, name) | ast.Constant(str(name)) if node not in in_text:
                    uses.append((folder, name, path))
                case ast.ImportFrom(str(module), names) if module.startswith("trio_agents."):
                    if module.split(".")[1] != folder:
                        uses += [(folder, alias.name, path) for alias in names]
                case ast.JoinedStr(values):
                    in_text.update(values)
    assert not {
        f"{path.relative_to(PACKAGE)}: {name}"
        for folder, name, path in uses
        if is_private(name) and owners[name] and folder not in owners[name]
    }


def test_no_test_module_imports_another():
    for path in TESTS.rglob("*.py"):
        if not re.search(r"(?<!def )\btest_", text := path.read_text()):
            continue  # parsing them all takes seconds
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("tests"):
                names = [*node.module.split("."), *(alias.name for alias in node.names)]
                assert not any(name.startswith("test_") for name in names), path


def test_processes_start_in_one_folder():
    starters = {"run_process", "open_process", "Popen", "posix_spawn", "posix_spawnp", "fork"}
    for folder, path, tree in modules(*starters):
        used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        assert folder == "processes" or not used & starters, path


def test_every_public_module_is_pinned():
    folders = {folder_of(path) for path in PACKAGE.rglob("*.py")}
    assert {folder for folder in folders if folder[0] != "_"} == PUBLIC.keys() - {""}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_exported_names(name):
    module = importlib.import_module(f"trio_agents.{name}".rstrip("."))
    assert sorted(module.__all__) == sorted(PUBLIC[name].split())
    assert all(hasattr(module, exported) for exported in module.__all__)


def test_importing_the_package_imports_no_edge_and_no_extra():
    code = "import sys, trio_agents; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    extras = {"mcp", "numpy", "opentelemetry", "pydantic", "rich", "temporalio", "xllamacpp"}
    extras |= {"cattrs", "regress"}
    extras |= {"asyncio", "genai_prices", "httptools", "jiter", "jsonschema", "sqlalchemy", "yaml"}
    assert not set(loaded) & (extras | {f"trio_agents.{edge}" for edge in EDGES})


def test_the_models_that_load_late_are_listed_like_any_other_name():
    models = importlib.import_module("trio_agents.models")
    assert set(models.__all__) <= set(dir(models))
    for name in ("Anthropic", "Gemini", "OpenAI", "OpenAIChat"):
        assert getattr(models, name).__name__ == name
    with pytest.raises(AttributeError, match="has no attribute 'Claude'"):
        _ = models.Claude
