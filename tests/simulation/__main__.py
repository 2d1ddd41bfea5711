"""Run a range of seeds, and print each failure's seed and short history. Exits with 1 if any."""

import argparse
import concurrent.futures
import gc
import signal
import sys
import time
import warnings

from tests.simulation.scenario import simulate
from tests.simulation.world import Endless

_SEEDS_AT_ONCE = 50
_HANG_SECONDS = 60


def _give_up(*_):
    raise Endless


def run(seeds, shows_history):
    """The reports on those that fail, and the seconds of CPU that they all took."""
    warnings.simplefilter("error")
    signal.signal(signal.SIGALRM, _give_up)  # a task that waits under a shield ignores any deadline
    gc.collect()  # what is frozen is never freed
    gc.freeze()  # or each collection goes through all that has been imported
    reports, start = [], time.process_time()
    for seed in seeds:
        signal.alarm(_HANG_SECONDS)
        verdict = simulate(seed)
        signal.alarm(0)
        if shows_history:
            print(verdict.report(lines=None), flush=True)
        if verdict.faults:
            reports.append(verdict.report())
    return reports, time.process_time() - start


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int, help="how many seeds")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes")
    parser.add_argument("--history", action="store_true", help="print all of each seed's history")
    options = parser.parse_args()
    if options.count < 1 or options.jobs < 1:
        parser.error("COUNT and --jobs must be 1 or more")
    seeds = range(options.first, options.first + options.count)
    batches = [seeds[at : at + _SEEDS_AT_ONCE] for at in range(0, len(seeds), _SEEDS_AT_ONCE)]
    failures = seconds = 0
    with concurrent.futures.ProcessPoolExecutor(options.jobs) as pool:
        for reports, spent in pool.map(run, batches, [options.history] * len(batches)):
            failures, seconds = failures + len(reports), seconds + spent
            if reports and not options.history:
                print(*reports, sep="\n", flush=True)
    each = 1000 * seconds / len(seeds)
    print(f"{len(seeds):,} seeds, {failures:,} failed, {each:.0f} ms of CPU each")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
