"""Fuzz the parsers with atheris, one after another. Exits with 1 if anything is found.

python -m tests.fuzz [TARGET ...] [--seconds N]
python -m tests.fuzz TARGET --replay FILE

The recordings that TRIO_AGENTS_WIRE and TRIO_AGENTS_WIRE_SERVICES name, if set, are seeds as well.
"""

import argparse
import hashlib
import importlib
import re
import shutil
import subprocess
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

MODULES = {
    "stored": ["continuation", "history", "snapshot", "repairs", "exact"],
    "rows": ["log", "cut", "minutes", "letter", "old-key"],
    "http": ["http"],
    "models": ["sse", "chat", "responses", "anthropic", "gemini", "errors"],
    "whole": ["whole", "vectors"],
    "web": ["post", "page-result", "cursor"],
    "attached": ["file", "url"],
    "asked": ["paths", "queries", "request-log"],
    "texts": ["skill", "skill-policy", "partial", "think", "sentences", "secrets", "pattern"],
    "files": ["recording", "recorded-calls", "audit", "edit", "line-ends", "settings", "rules"],
    "remote": ["batch", "uploads", "a2a-client", "a2a-server", "a2a-task"],
    "clis": ["claude", "codex", "pi", "acpx", "acp", "app-server", "tool-server"],
}
TARGETS = {name: module for module, names in MODULES.items() for name in names}
ROOT = str(Path(__file__).parents[2])
MAX_BYTES = 32_768
HANG_SECONDS = 10


def load(name):
    """The function that checks one input, and the function that gives the seeds."""
    return importlib.import_module(f"tests.fuzz.{TARGETS[name]}").TARGETS[name]


def work(name, seconds, folder):
    """Be the fuzzer. It goes on after a finding, and keeps one input for each place that fails."""
    import atheris

    from tests.fuzz.mutate import Mutator

    with atheris.instrument_imports(include=["trio_agents"], enable_loader_override=False):
        check, make_seeds = load(name)
    seeds = [seed for seed in make_seeds() if len(seed) <= MAX_BYTES]
    (corpus := folder / "corpus").mkdir()
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)

    def check_one(data):
        try:
            check(data)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            ours = [(f.filename, f.lineno) for f in frames if f.filename.startswith(ROOT)]
            place = f"{type(error)} {ours[-1]}".encode()
            path = folder / f"finding-{hashlib.sha256(place).hexdigest()[:8]}"
            if not path.exists() or len(data) < path.stat().st_size:
                path.write_bytes(data)
                path.with_suffix(".txt").write_text(traceback.format_exc(-4), errors="replace")

    warnings.simplefilter("error")
    flags = [f"-max_total_time={seconds}", f"-max_len={MAX_BYTES}", f"-timeout={HANG_SECONDS}"]
    flags += ["-len_control=0", "-print_final_stats=1", f"-artifact_prefix={folder}/finding-"]
    # `Fuzz` replaces `Mutate`, so it must be looked up late.
    mutator = Mutator(seeds, lambda data, size: atheris.Mutate(data, size))
    atheris.Setup([name, str(corpus), *flags], check_one, custom_mutator=mutator)
    atheris.Fuzz()


def fuzz(name, seconds):
    """Run one fuzzer in a process of its own, as libFuzzer never returns. Say if all was well."""
    folder = Path(tempfile.mkdtemp(prefix=f"fuzz-{name}-"))
    command = [sys.executable, "-m", "tests.fuzz", name, f"--seconds={seconds}", f"--in={folder}"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    executions = re.search(r"number_of_executed_units: (\d+)", done.stderr)
    findings = sorted(path for path in folder.glob("finding-*") if not path.suffix)
    count = int(executions[1]) if executions else 0
    length = "stopped early" if done.returncode else f"{seconds} s"
    print(f"{name}: {length}, {count:,} executions, {len(findings)} findings", flush=True)
    for path in findings:
        print(f"\npython -m tests.fuzz {name} --replay {path}")
        if (report := path.with_suffix(".txt")).exists():
            print(report.read_text()[-2000:], flush=True)
    if done.returncode:
        print(done.stderr[-2000:], flush=True)
    passed = not (findings or done.returncode)
    shutil.rmtree(folder if passed else folder / "corpus", ignore_errors=True)
    return passed


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"by default all of: {' '.join(TARGETS)}")
    parser.add_argument("--seconds", type=int, default=120, help="for each target")
    parser.add_argument("--replay", type=Path, help="check this one input, without atheris")
    parser.add_argument("--in", dest="folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := [name for name in options.targets if name not in TARGETS]:
        parser.error(f"there is no target {unknown[0]!r}; choose from {', '.join(TARGETS)}")
    if options.seconds < 1:  # to libFuzzer, 0 means for ever
        parser.error("--seconds must be 1 or more")
    if options.replay and len(options.targets) != 1:
        parser.error("--replay needs the one target that the input is for")
    if options.replay:
        load(options.targets[0])[0](options.replay.read_bytes())
    elif options.folder:
        work(options.targets[0], options.seconds, options.folder)
    else:
        outcomes = [fuzz(name, options.seconds) for name in options.targets or TARGETS]
        sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
