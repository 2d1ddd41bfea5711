import shutil
import tempfile

import pytest

from tests.coding.fakes import WIRES, Fake
from tests.coding.repos import sh

UTILITIES = ("bwrap", "cat", "git", "head", "rm", "seq", "setsid", "sh", "sleep", "tr", "yes")


@pytest.fixture
def fakes(tmp_path, monkeypatch):
    """A `Fake` for each CLI, by its executable. ``PATH`` leads to no real one."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "repo").mkdir()
    for name in UTILITIES:
        if path := shutil.which(name):
            (tmp_path / "bin" / name).symlink_to(path)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    return {name: Fake(wire, tmp_path) for name, wire in WIRES.items()}


@pytest.fixture(params=WIRES)
def fake(request, fakes):
    return fakes[request.param]


@pytest.fixture
def claude(fakes):
    return fakes["claude"]


@pytest.fixture
def mark(tmp_path, monkeypatch):
    """What `tests.support.procs.marked` finds the processes of this test by."""
    monkeypatch.setenv("TEST_MARK", mark := f"{tmp_path}/mark")
    return mark


@pytest.fixture
def no_keeper(request, monkeypatch):
    """Start each command as a bare process group, which spares it a Python's start.

    A test that looks for what is left, and so takes `mark`, keeps its keepers.
    """
    if "mark" not in request.fixturenames:
        monkeypatch.setattr("trio_agents.processes._posix.has_python", lambda: False)


@pytest.fixture
def repo(tmp_path, monkeypatch):
    """A repository with one commit, under no settings of this machine."""
    for folder in ("repo", "temp"):
        (tmp_path / folder).mkdir(exist_ok=True)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temp"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    (tmp_path / ".gitconfig").write_text("[user]\nname = test\nemail = test@example.com\n")
    script = "git init -q; echo old > code; echo '*.log' > .gitignore; git add .; git commit -qm 1"
    sh(tmp_path / "repo", script)
    return tmp_path / "repo"
