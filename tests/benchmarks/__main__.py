"""The benchmarks. They need Linux, and exit with 1 if a target is missed.

python -m tests.benchmarks [section ...]
"""

import multiprocessing
import os
import platform
import re
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.benchmarks import bridge, commands, compare, decoders, growth, load, partial, storage
from tests.benchmarks.background import background
from tests.benchmarks.bulk import bulk
from tests.benchmarks.long_run import prefix
from tests.benchmarks.server import serving
from tests.benchmarks.store_chats import store_age, store_crowd, store_postgres
from tests.benchmarks.store_load import store_load

# Each is given the server's origin, and returns whether its targets held.
SECTIONS = {
    "baseline": compare.baseline,
    "own-client": compare.own_client,
    "peers": compare.peers,
    "crowd": compare.crowd,
    "asyncio": bridge.bridge,
    "growth": growth.growth,
    "partial": partial.partial,
    "decoders": decoders.decoders,
    "msgspec": decoders.msgspec,
    "latency": load.latency,
    "stalled": load.stalled,
    "store": storage.store_growth,
    "store-peer": storage.store_peer,
    "store-load": store_load,
    "bulk": bulk,
    "store-crowd": store_crowd,
    "store-postgres": store_postgres,
    "store-age": store_age,
    "background": background,
    "commands": commands.commands,
    "prefix": prefix,
}


def _run(name):
    with serving() as origin:
        return SECTIONS[name](origin)


def main(names):
    if unknown := [name for name in names if name not in SECTIONS]:
        sys.exit(f"There is no section {unknown[0]!r}. Choose from: {', '.join(SECTIONS)}.")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # ten thousand sockets and more
    processor = re.search("model name.*: (.*)", Path("/proc/cpuinfo").read_text())
    print(
        f"{os.cpu_count()} cores of {processor[1] if processor else platform.machine()}, "
        f"Python {platform.python_version()}, load average {os.getloadavg()[0]:.1f}",
        flush=True,
    )
    # Each in a new process, so that none inherits the heap of another.
    missed = []
    for name in names or SECTIONS:
        print(f"\n## {name}\n", flush=True)
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            if not process.submit(_run, name).result():
                missed.append(name)
    if missed:
        sys.exit(f"\nTargets were missed in: {', '.join(missed)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
