"""Letting a sandboxed CLI keep its state, and not change its settings.

In a sandbox a CLI must write its state folder, for its sessions and its login. But that also holds
its settings, which name commands that would later run unconfined. So those are read-only.

A mount needs something to stand on, so a missing setting gets an empty *placeholder*, which is
known by its date. Removing one would lift the mount in every sandbox. So each launch shares a
lock on the folder, and the last to leave removes them all, with any that a killed process left.
"""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from pathlib import Path

import attrs

from trio_agents._locks import hold
from trio_agents._values.errors import CommandError
from trio_agents.coding._clis.needs import Needs, Place
from trio_agents.processes import Sandbox

_PLACEHOLDER_DATE = 123_456_788  # in 1973, and even, as some file systems need
_PATIENCE = 30
# Instructions, and what hooks call. None is made, as an empty one could hide another of its kind.
_IF_THERE = "*.md *.sh *.py *.js *.ts *.toml .env .config.json scripts bin local packages npm git"


async def widen(
    sandbox: Sandbox, needs: Needs, env: Mapping[str, str], until: AsyncExitStack
) -> Sandbox:
    """``sandbox`` with a CLI's own files in reach, for the length of a launch."""
    if attrs.evolve(sandbox) != sandbox:  # a copy follows the links of today
        raise CommandError("A path of this Sandbox has since become a link. Make it anew.")
    folders = [place.under(env) for place in needs.writes]
    settings = []
    try:
        for place in [*needs.writes, *(place for place in needs.reads if place.settings)]:
            settings += await until.enter_async_context(_settings_in(place, env))
        found = [path for top in folders for each in _IF_THERE.split() for path in top.glob(each)]
        links = {path: path.readlink() for path in settings + found if path.is_symlink()}
    except OSError as error:
        raise CommandError(
            f"A coding CLI's state folder cannot be made: {error}. Give it another HOME."
        ) from error
    until.callback(_put_back, links)
    # The last launch may have left a link by such a name, to have us show what it leads to.
    settings += [path for path in found if path not in links]
    reads = [*map(Path, sandbox.read), *settings, *(place.under(env) for place in needs.reads)]
    return attrs.evolve(sandbox, write=[*sandbox.write, *folders], read=reads)


def _put_back(links: Mapping[Path, Path]) -> None:
    """A mount protects only what a link leads to, and the link itself can be replaced."""
    for path, target in links.items():
        if not path.is_symlink() or path.readlink() != target:
            with suppress(FileNotFoundError):
                path.rename(f"{path}.{os.urandom(4).hex()}.rejected")
            path.symlink_to(target)


@asynccontextmanager
async def _settings_in(place: Place, env: Mapping[str, str]) -> AsyncIterator[list[Path]]:
    """Make a state folder. Give its settings, which all exist for the length of the block."""
    folder = place.under(env)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    settings = [folder / name for name in place.settings.split()]
    try:
        with ExitStack() as lock:
            if not await hold(folder, lock, _PATIENCE, shared=True):
                raise TimeoutError(f"another process keeps {folder} locked")
            for path in settings:
                _make_placeholder(path)
            yield settings
    finally:
        with suppress(OSError), ExitStack() as lock:
            for path in settings if await hold(folder, lock) else ():
                _remove_placeholder(path)


def _make_placeholder(path: Path) -> None:
    with suppress(FileExistsError):
        if path.suffix or path.name.startswith("."):
            with path.open("x") as file:
                file.write("{}\n" if path.suffix == ".json" else "")
        else:
            path.mkdir()
        os.utime(path, (_PLACEHOLDER_DATE, _PLACEHOLDER_DATE))


def _remove_placeholder(path: Path) -> None:
    """Not one that the user has written to meanwhile, which has given it a new date."""
    with suppress(OSError):
        if path.lstat().st_mtime == _PLACEHOLDER_DATE:
            (os.rmdir if path.is_dir() else os.unlink)(path)
