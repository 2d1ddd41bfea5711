"""`nox` runs lint, types and tests. `nox -l` lists the rest."""

import os
import sys
import tempfile
from pathlib import Path

import nox

nox.options.sessions = ["lint", "types", "tests"]
nox.options.default_venv_backend = "uv|virtualenv"
nox.options.reuse_venv = "yes"
if not sys.argv[1:]:
    nox.options.parallel = 3  # which holds back each one's output until it ends

PROJECT = nox.project.load_toml("pyproject.toml")
EXTRAS = f".[{','.join(PROJECT['project']['optional-dependencies'])}]"
ROOT = Path(__file__).parent
# One more worker than cores, since many tests wait for a socket or a process.
WORKERS = ["-n", str((os.cpu_count() or 1) + 1)]
PARALLEL = ["-q", *WORKERS, "--dist=worksteal"]
# The local model takes every core, and is several times slower if it has to share them.
NEEDS_EVERY_CORE = "local_model or test_quickstart.py or (test_local.py and not interruption)"


def install(session, *groups, options=()):
    # Many tests start a Python, and each would otherwise compile all that it imports.
    session.env["PYTHONDONTWRITEBYTECODE"] = ""
    session.install(*options, "-e", EXTRAS, *nox.project.dependency_groups(PROJECT, *groups))


@nox.session(allow_parallel=True)
def lint(session):
    """Check all the code with ruff."""
    session.install("ruff")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")


@nox.session(allow_parallel=True)
def types(session):
    """Check the source with mypy, and the typing examples with mypy and pyright."""
    install(session, "types")
    session.run("mypy")
    session.run("pyright", "--pythonpath", str(Path(session.bin) / "python"))


@nox.session(allow_parallel=True)
def tests(session):
    """Run the tests that need no model, CLI, server or browser. Arguments go to pytest."""
    install(session, "test")
    session.run("pytest", *PARALLEL, "-m", "not slow", *session.posargs)


@nox.session(venv_backend="uv")
def oldest(session):
    """Run the tests, the slow ones too, with the lowest version of each dependency."""
    floors = [*PROJECT["project"]["dependencies"]]
    for extra in PROJECT["project"]["optional-dependencies"].values():
        floors += extra
    install(session, "test", options=[floor.split(",")[0].replace(">=", "==") for floor in floors])
    session.run("pytest", *PARALLEL, *session.posargs)


@nox.session
def live(session):
    """Drive the local model, the real coding CLIs, real servers and a browser, on loopback."""
    install(session, "live")
    pytest = ["pytest", "-q", "-rs", "--durations=10", "--timeout=480"]
    if session.posargs:
        session.run(*pytest, *session.posargs)
        return
    session.run_install("python", "-m", "tests.live.programs")
    session.run(*pytest, "tests/live", "-k", NEEDS_EVERY_CORE)
    by_file = [*WORKERS, "--dist=loadgroup", "--no-loadscope-reorder"]  # see tests/live/conftest.py
    session.run(*pytest, "tests/live", "-k", f"not ({NEEDS_EVERY_CORE})", *by_file)


@nox.session(reuse_venv=False, allow_parallel=True)
@nox.parametrize("source", ["wheel", "git"])
def package(session, source):
    """Install from a built wheel or from a git URL, and run outside the checkout."""
    with tempfile.TemporaryDirectory() as folder:
        if source == "wheel":
            session.install("build[uv]")
            session.run("pyproject-build", "--installer=uv", "--outdir", folder, silent=True)
            session.install(str(next(Path(folder).glob("*.whl"))))
        else:
            session.install(f"trio-agents @ git+{ROOT.as_uri()}")
        with session.chdir(folder):
            session.run("python", "-I", "-W", "error", str(ROOT / "tests/installed.py"))


@nox.session(allow_parallel=True)
def docs(session):
    """Build the manual into docs/_build. Any warning is an error."""
    install(session, "docs")
    session.run("sphinx-build", "-q", "-E", "-W", "--keep-going", "docs", "docs/_build")


@nox.session
def bench(session):
    """Measure CPU, memory and latency against bare httpx2 and the peers."""
    install(session, "test", options=["-r", "tests/benchmarks/requirements.txt"])
    session.run("python", "-m", "tests.benchmarks", *session.posargs)


@nox.session
def soak(session):
    """Run 100,000 sessions and see that nothing grows, kill 200 runs, and simulate 50,000 seeds."""
    install(session, "test")
    session.run("python", "-m", "tests.benchmarks.soak", *session.posargs)
    session.run("python", "-m", "tests.benchmarks.kills")
    session.run("python", "-m", "tests.simulation", "0", "50000", f"--jobs={os.cpu_count() or 1}")


@nox.session
def fuzz(session):
    """Fuzz the parsers with atheris."""
    install(session, "test", options=["atheris"])
    session.run("python", "-m", "tests.fuzz", *session.posargs)
