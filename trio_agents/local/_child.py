"""Both sides of the talk with a child process: one JSON line in, and JSON lines out.

The child's lines are ``{"status", "percent"}`` for the user to watch, and then one outcome:
``{"unusable": why}``, ``{"failed": why}``, or whatever its success gives.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from typing import Any, NoReturn

import attrs
import trio

from trio_agents._values.errors import CommandError
from trio_agents.local._sources import BadSource
from trio_agents.processes import Command, open_command

MARK = "trio_agents.local "  # sets our lines apart from whatever a library prints


def take_order() -> Any:
    return json.loads(sys.stdin.buffer.readline())


def say(**message: object) -> None:
    with suppress(OSError):  # the host is gone, and the keeper is about to end us
        os.write(1, f"\n{MARK}{json.dumps(message)}\n".encode())


@asynccontextmanager
async def open_helper(
    module: str, order: object, *, doing: str, grace: float
) -> AsyncIterator[tuple[Command, dict[str, Any]]]:
    """Run ``module`` as a child, and give it with its outcome.

    The order goes by stdin, since arguments are there for every user of the machine to read.
    """
    if getattr(sys, "frozen", False):
        raise CommandError(
            "A local model needs a Python interpreter, which a frozen program lacks."
        )
    argv = [sys.executable, "-P", "-m", module]
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),  # to import what we do
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }
    # Threads that spin while they wait make llama.cpp ten times slower once one core is busy.
    env.setdefault("OMP_WAIT_POLICY", "passive")
    async with open_command(argv, env=env, grace=grace) as child:
        with suppress(trio.BrokenResourceError):
            await child.stdin.send_all(json.dumps(order).encode() + b"\n")
        outcome = await _outcome(child)
        if outcome is None:
            await raise_when_dead(child, doing)
        if "unusable" in outcome:
            raise BadSource(outcome["unusable"])
        if "failed" in outcome:
            raise CommandError(f"{doing} failed with {outcome['failed']}", stderr=child.stderr)
        yield child, outcome


async def raise_when_dead(child: Command, doing: str) -> NoReturn:
    async for _ in child.lines:
        pass
    status = await child.wait()
    said = child.stderr[-2000:].decode(errors="replace").strip()
    raise CommandError(
        f"{doing} failed: the process ended with status {status}"
        + (f", saying:\n{said}" if said else ". It may have run out of memory."),
        returncode=status,
        stderr=child.stderr,
    )


async def _outcome(child: Command) -> dict[str, Any] | None:
    with closing(_Display()) as display:
        async for line in child.lines:
            if line.startswith(MARK.encode()):
                message: dict[str, Any] = json.loads(line[len(MARK) :])
                if "status" not in message:
                    return message
                display.show(**message)
    return None


@attrs.define
class _Display:
    """Progress on stderr: a line that is rewritten on a terminal, and a few lines in a log."""

    _last: tuple[str, int] | None = None
    _open: bool = False

    def show(self, status: str, percent: int | None = None) -> None:
        text = status if percent is None else f"{status}: {percent}%"
        step = (status, (percent or 0) // 25)
        if self._last and self._last[0] != status:
            self.close()
        if sys.stderr and sys.stderr.isatty():
            print(f"\r{text}", end="", file=sys.stderr, flush=True)
            self._open = True
        elif step != self._last:
            print(text, file=sys.stderr, flush=True)
        self._last = step

    def close(self) -> None:
        if self._open:
            print(file=sys.stderr, flush=True)
            self._open = False
