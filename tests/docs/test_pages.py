"""Every Python block in the manual runs: those of one page in order, as a script."""

import contextvars
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("docs/how-to/*.md")),
]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
OWN_PROCESS = {"temporal.md", "tracing.md"}  # they may change a whole process's state

# These pages show real models. Their agents get scripted ones here, by name.
PRELUDE = """
from trio_agents import ToolCall
from trio_agents.testing import ScriptedModel, override
_scripts = override({{name: ScriptedModel(*r, repeat=True) for name, r in {}.items()}})
_scripts.__enter__()
"""
SCRIPTS = {
    "README.md": """{
        "security": ["Nothing."], "style": ["Fine."], "judge": [{"ship": True, "reason": "Good"}]
    }""",
    "tutorial.md": """{
        "guide": [ToolCall("temperature", {"city": "Oslo"}), "It is 4 degrees."],
        "optimist": ["Go!"], "pessimist": ["Stay."], "planner": [{"go": True, "pack": ["coat"]}],
    }""",
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    prelude = [PRELUDE.format(SCRIPTS[page.name])] if page.name in SCRIPTS else []
    ending = ["_scripts.__exit__(None, None, None)"] if prelude else []
    script = tmp_path / "page.py"
    script.write_text("\n".join(prelude + BLOCK.findall(page.read_text()) + ending))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(script)])
    if page.name in OWN_PROCESS:
        subprocess.run([sys.executable, "-W", "error", script], check=True, timeout=100)
    else:
        contextvars.Context().run(runpy.run_path, str(script), run_name="__main__")


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:|#)([^)#\s]+)", BLOCK.sub("", page.read_text())):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_ci_runs_the_readmes_commands():
    commands = re.findall(r"^pip install -q uv && (.*)$", (ROOT / "README.md").read_text(), re.M)
    assert len(commands) == 2
    assert set(commands) <= set((ROOT / ".ci/run").read_text().splitlines())
