import functools
import gc
import inspect
import os
import signal
import sys

import pytest
import trio
from hypothesis import HealthCheck, settings

OUTSIDE = ("OPENAI", "ANTHROPIC", "GEMINI", "GOOGLE", "OLLAMA", "OPENROUTER", "DEEPSEEK", "GROQ")
OUTSIDE += ("MISTRAL", "AZURE", "AWS", "CLAUDE", "CODEX", "OTEL", "TEMPORAL", "CLOUD_ML")

# A shell starts a background job with Ctrl-C ignored, and children would inherit that.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

# Collecting the tests makes millions of objects that stay, and the default would scan them often.
gc.set_threshold(20_000)

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", settings.get_profile("quick"), max_examples=20_000)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def no_providers(monkeypatch):
    """No test sees a key, an endpoint or a proxy of the machine that it runs on."""
    for name in list(os.environ):
        if name.startswith(OUTSIDE) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """The first worker to reach a file compiles it and its imports, and the others wait for that.

    In a new checkout they would otherwise go in step, and each compile everything.
    """
    if sys.platform != "linux" or not isinstance(collector, pytest.File | pytest.Directory):
        return (yield)
    import fcntl

    descriptor = os.open(collector.path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        return (yield)
    finally:
        os.close(descriptor)


def pytest_collection_modifyitems(items):
    """pytest-trio counts a test as passed if `Cancelled` escapes from it. That hides leaks."""
    for item in items:
        if inspect.iscoroutinefunction(getattr(item, "obj", None)):
            item.obj = failing_on_cancelled(item.obj)


def pytest_collection_finish():
    gc.freeze()


def failing_on_cancelled(test):
    @functools.wraps(test)
    async def guarded(**fixtures):
        try:
            await test(**fixtures)
        except trio.Cancelled as error:
            raise AssertionError("Cancelled escaped from the test") from error

    return guarded
