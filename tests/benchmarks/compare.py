"""This library beside bare httpx2 and its peers, each in a process of its own."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile

from tests.benchmarks.report import Table, duration
from tests.benchmarks.server import Script

BASELINE = {"bare": "Bare httpx2", "ours": "trio_agents"}
LIMIT = {"bare_socket": "Bare socket"}
THROUGH_AIO = {"ours_aio": "Through `aio`"}
PEERS = {"pydantic_ai": "Pydantic AI", "openai_agents": "OpenAI Agents", "langgraph": "LangGraph"}

# A worker's whole environment, so that it finds no key, proxy or collector.
NO_TELEMETRY = {
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
}

# What is measured, the reply, streams at once, runs in each, units in a run, rounds, the target.
CPU = [
    ("CPU per token, 2,000-token burst", Script(2000), 1, 2, 2000, 9, 0.4),
    ("CPU per token, 100 streams at 20 ms a token", Script(200, 20), 100, 1, 200, 3, 0.75),
    ("CPU per one-token run", Script(), 1, 40, 1, 21, 0.9),
    ("The same, if the server pauses for 3 ms", Script(1, 3), 1, 10, 1, 21, None),
    ("CPU per turn of a 10-turn tool loop", Script(calls=9), 1, 3, 10, 21, 0.85),
]


@contextlib.contextmanager
def worker(name, origin):
    """Start a library's process, and give a function that has it do a job."""

    def perform(script, streams=1, runs=1):
        job = {"url": script.at(origin), "tools": bool(script.calls), "tokens": script.tokens}
        print(json.dumps(job | {"streams": streams, "runs": runs}), file=process.stdin, flush=True)
        if not (line := process.stdout.readline()):
            sys.exit(f"{name} failed. The peers are in tests/benchmarks/requirements.txt.")
        return json.loads(line)

    with (
        tempfile.TemporaryDirectory() as home,
        subprocess.Popen(
            [sys.executable, "-m", "tests.benchmarks.worker", name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=NO_TELEMETRY | {"HOME": home, "SSL_CERT_FILE": os.environ["SSL_CERT_FILE"]},
        ) as process,
    ):
        yield perform


def in_turns(names, measure, rounds):
    """Samples of each library. They take turns, so that neighbours meet the same noise."""
    samples = {name: [] for name in names}
    for _ in range(rounds):
        for name in names:
            samples[name].append(measure(name))
    return samples


def _ratio(bare, ours):
    return statistics.median(one / other for one, other in zip(ours, bare, strict=True))


def _row(table, measure, samples, ceiling, show=duration):
    """``ceiling`` is the most that ours may be of bare httpx2's, if there is such a target."""
    medians = {name: statistics.median(column) for name, column in samples.items()}
    ratio = _ratio(samples["bare"], samples["ours"])
    if PEERS.keys() <= samples.keys():  # then there are too few rounds to judge a ratio
        target = "under every peer"
        holds = max(medians["ours"], medians["ours_aio"]) < min(medians[name] for name in PEERS)
    else:
        target = f"at most {ceiling}" if ceiling else ""
        holds = not ceiling or ratio <= ceiling
    table.row(measure, *map(show, medians.values()), f"{ratio:.2f}", target=target, holds=holds)


def _cpu(names, origin, repeats):
    with contextlib.ExitStack() as stack:
        workers = {name: stack.enter_context(worker(name, origin)) for name in names}
        for measure, script, streams, runs, units, rounds, ceiling in CPU:
            for perform in workers.values():
                perform(script if not script.gap_ms else Script())  # to warm up

            def cpu(name, job=(script, streams, runs), count=streams * runs * units):
                return workers[name](*job)["cpu"] / count

            samples = in_turns(names, cpu, rounds if script.gap_ms else rounds * repeats)
            yield measure, samples, ceiling


def _at_once(name, origin, sessions, together=1):
    with worker(name, origin) as perform:
        perform(Script())
        return perform(Script(20, 100, together=together), streams=sessions)


def _thousand(table, names, origin, repeats):
    costs = in_turns(names, lambda name: _at_once(name, origin, 1000), repeats)
    walls = {name: [cost["wall"] for cost in costs[name]] for name in names}
    peaks = {name: [cost["peak"] for cost in costs[name]] for name in names}
    _row(table, "1,000 sessions at once, 20 tokens at 100 ms", walls, 1)
    _row(table, "Their peak memory", peaks, None, "{:.0f} MB".format)


def _start(table, names, origin, repeats):
    def cold(name):
        with worker(name, origin) as perform:
            return perform(Script())["since_import"]

    samples = in_turns(names, cold, 5 * repeats)
    _row(table, "CPU to import, make a model and get a first reply", samples, 1.5)


def _compare(libraries, origin, repeats):
    table = Table("Measure", *libraries.values(), "Ours to bare httpx2")
    for row in _cpu(list(libraries), origin, repeats):
        _row(table, *row)
    for part in (_thousand, _start):
        part(table, list(libraries), origin, repeats)
    return table.held


def peers(origin):
    return _compare(LIMIT | BASELINE | THROUGH_AIO | PEERS, origin, repeats=1)


def baseline(origin):
    """Without the peers there is time for more rounds, and so for steadier ratios."""
    return _compare(BASELINE, origin, repeats=3)


def own_client(origin):
    table = Table("Measure", "Bare httpx2", "With `http_client=`", "Ratio")
    for measure, samples, _ in _cpu(["bare", "ours_client"], origin, repeats=1):
        medians = map(statistics.median, samples.values())
        table.row(measure, *map(duration, medians), f"{_ratio(*samples.values()):.2f}")
    return True


def crowd(origin, sessions=10_000):
    """The server answers none until all are connected. A worker fails unless all complete."""
    names = ["bare_socket", "bare_each", "ours"]
    socket, bare, ours = costs = [_at_once(name, origin, sessions, sessions) for name in names]
    table = Table(f"{sessions:,} sessions, 20 tokens at 100 ms", "Bare socket", *BASELINE.values())
    walls = [duration(cost["wall"]) for cost in costs]
    table.row("Time", *walls, target="at most bare httpx2's", holds=ours["wall"] <= bare["wall"])
    table.row("CPU", *(duration(cost["cpu"]) for cost in costs))
    above = (ours["growth"] - socket["growth"]) * 1000 / sessions
    sizes = [f"{cost['growth'] * 1000 / sessions:.0f} KB" for cost in costs]
    table.row("Memory a session", *sizes, target="at most 40 KB over a socket", holds=above <= 40)
    return table.held
