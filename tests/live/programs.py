"""Pinned versions of the real programs that the live tests drive, each set in a cache folder.

``python -m tests.live.programs`` installs them all. Nox runs it before the tests, so that no two
workers install the same thing at once.
"""

import contextlib
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

NODE = "nodejs=22.22.3"
CLIS = [
    "@anthropic-ai/claude-code@2.1.358",
    "@openai/codex@0.177.3",
    "@earendil-works/pi-coding-agent@1.10.0",
    "acpx@0.19.1",
    "pi-acp@0.0.34",  # an agent for acpx to talk to
    "@google/gemini-cli@0.72.0",
    "opencode-ai@1.19.5",
]
MCP_FROM_NPM = [
    "@modelcontextprotocol/server-filesystem@2026.8.31",
    "@modelcontextprotocol/server-everything@2026.8.31",
]
MCP_FROM_PYPI = "mcp-server-git==2026.10.19"


def coding_clis():
    """Return the folders to put on ``PATH``. It takes ``micromamba``, and a minute or two once."""
    with _cached("coding", NODE, CLIS) as (folder, is_new):
        if is_new:
            _node(folder, NODE)
            _npm(folder, folder / "clis", CLIS)
    return [folder / "clis/node_modules/.bin", folder / "node/bin"]


def mcp_servers():
    """Return a folder with the servers in it, and with Node if this machine has none."""
    with _cached("mcp", MCP_FROM_NPM, MCP_FROM_PYPI, sys.version) as (folder, is_new):
        if is_new:
            if not shutil.which("npm"):
                _node(folder, "nodejs")
            _npm(folder, folder, MCP_FROM_NPM)
            _run(sys.executable, "-m", "venv", folder / "python")
            _run(folder / "python/bin/pip", "install", "-q", "--no-compile", MCP_FROM_PYPI)
    return folder


@contextlib.contextmanager
def _cached(name, *pins):
    """A folder for ``pins``, and whether the block has to fill it."""
    digest = hashlib.sha256(repr(list(pins)).encode()).hexdigest()[:12]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "trio-agents-live" / f"{name}-{digest}"
    if is_new := not (folder / "complete").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
    yield folder, is_new
    (folder / "complete").touch()


def _node(folder, package):
    assert shutil.which("micromamba"), "Install micromamba, with which these tests get Node."
    _run("micromamba", "create", "-qy", "-p", folder / "node", "-c", "conda-forge", package)


def _npm(folder, prefix, packages):
    prefix.mkdir(exist_ok=True)
    env = os.environ | {"PATH": os.pathsep.join([str(folder / "node/bin"), os.environ["PATH"]])}
    _run("npm", "install", "--prefix", prefix, "--no-audit", "--no-fund", *packages, env=env)


def _run(*argv, env=None):
    subprocess.run(argv, check=True, timeout=600, env=env)


if __name__ == "__main__":
    coding_clis()
    mcp_servers()
