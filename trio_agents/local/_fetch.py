"""A child process that downloads and converts a model, and so can be stopped at any moment.

Its order names a cache ``entry``, and a ``folder`` or a ``repository`` to make it from.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import filelock
import huggingface_hub as hub
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from trio_agents.local import _sources as sources
from trio_agents.local._child import say, take_order
from trio_agents.local._gguf import convert, describe
from trio_agents.local._sources import WHAT_WORKS, BadSource


class Gauge(contextlib.nullcontext[Any]):
    """As much of a ``tqdm`` as a download uses. It reports each further percent."""

    def __init__(self, what: str, total: float | None = None, initial: float = 0, **_: Any) -> None:
        super().__init__(self)
        self.what, self.total, self.n = what, total, initial
        self.percent = -1

    def update(self, n: float = 1) -> None:
        self.n += n
        percent = int(100 * self.n / self.total) if self.total else 0
        if percent != self.percent:
            self.percent = percent
            size = f" ({self.total / 1e6:,.0f} MB)" if self.total and self.total > 1e6 else ""
            say(status=self.what + size, percent=percent)


def download(repository: str, choice: str | None, downloads: Path, result: Path) -> Path | None:
    """Put GGUF files in ``result``, or else give the folder of safetensors that is to make one."""
    say(status=f"Looking up {repository}")
    info = hub.model_info(repository, timeout=30)
    names = [file.rfilename for file in info.siblings or ()]

    def get(name: str, *, quietly: bool = False) -> Path:
        bar: Any = None if quietly else partial(Gauge, f"Downloading {name}")
        return Path(
            hub.hf_hub_download(
                repository, name, revision=info.sha, local_dir=downloads, tqdm_class=bar
            )
        )

    if shards := sources.choose_gguf(names, choice):
        for path in map(get, shards):
            path.rename(result / path.name)
        return None
    weights = sources.choose_weights(names)
    for name in sources.DESCRIPTIONS:
        if name in names:
            get(name, quietly=True)
    describe(downloads)  # refuses another architecture before its gigabytes are fetched
    for name in weights:
        get(name)
    return downloads


def build(entry: Path, order: dict[str, Any]) -> None:
    workshop = sources.workshop(entry)
    result = workshop / "result"
    result.mkdir(parents=True)
    folder = order.get("folder")
    if folder is None:
        folder = download(order["repository"], order["choice"], workshop / "downloads", result)
    if folder is not None:
        convert(Path(folder), result / "model.gguf", Gauge("Converting to GGUF", total=1).update)
    for path in result.iterdir():
        with path.open("r+b") as file:
            os.fsync(file.fileno())  # or a power cut could leave the name without the bytes
    result.rename(entry)


def fetch(order: dict[str, Any]) -> None:
    entry = Path(order["entry"])
    entry.parent.mkdir(parents=True, exist_ok=True)
    lock = sources.lock(entry)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        say(status="Waiting for another process that is preparing this model")
        lock.acquire()
    discard = partial(shutil.rmtree, sources.workshop(entry), ignore_errors=True)

    def abandon(*_: object) -> None:
        discard()
        os._exit(1)

    signal.signal(signal.SIGTERM, abandon)
    discard()
    try:
        if not entry.exists():
            # In a thread, because a signal's handler cannot run while this one is in native code.
            with ThreadPoolExecutor() as pool:
                pool.submit(build, entry, order).result()
    finally:
        discard()


def main() -> None:
    try:
        fetch(take_order())
    except BadSource as error:
        say(unusable=str(error))
    except GatedRepoError:
        say(unusable="It is gated. Accept its terms on Hugging Face, and set HF_TOKEN.")
    except RepositoryNotFoundError:
        say(unusable=f"No such path or repository (a private one needs HF_TOKEN). {WHAT_WORKS}")
    except Exception as error:
        say(
            failed=f"{type(error).__name__}: {error}\nA first start needs sound files, room in "
            f"{sources.cache_root()} and, for a repository, the network."
        )
    else:
        say(done=True)


if __name__ == "__main__":
    main()
