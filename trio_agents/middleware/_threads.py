"""A time and a semaphore that hold across threads, each of which has its own ``trio.run``."""

from __future__ import annotations

import math
import threading
import time
from collections import OrderedDict

import attrs
import trio
from trio.lowlevel import TrioToken


@attrs.frozen
class Moment:
    """Each ``trio.run`` has a clock of its own, so another's moment goes by the system's."""

    _token: TrioToken | None = None
    _trio_time: float = -math.inf
    _system_time: float = -math.inf

    @classmethod
    def now(cls) -> Moment:
        return cls(trio.lowlevel.current_trio_token(), trio.current_time(), time.monotonic())

    def age(self) -> float:
        if self._token is trio.lowlevel.current_trio_token():
            return trio.current_time() - self._trio_time
        return time.monotonic() - self._system_time


class SharedSemaphore:
    """A fair semaphore for the tasks of any number of threads. Trio's own serves one."""

    def __init__(self, free: int, most: float = math.inf) -> None:
        self._most = most
        self._free = free
        self._lock = threading.Lock()
        self._waiters: OrderedDict[trio.Event, TrioToken] = OrderedDict()

    async def acquire(self) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        granted = trio.Event()
        with self._lock:
            if self._free:
                self._free -= 1
                return
            self._waiters[granted] = trio.lowlevel.current_trio_token()
        try:
            await granted.wait()
        except BaseException:
            with self._lock:
                was_waiting = self._waiters.pop(granted, None) is not None
            if not was_waiting:  # it was granted just as it was cancelled
                self.release()
            raise

    def release(self) -> None:
        with self._lock:
            if not self._waiters:
                self._free += self._free < self._most
                return
            granted, token = self._waiters.popitem(last=False)
            if token is trio.lowlevel.current_trio_token():
                granted.set()
            else:
                # Under the lock, so that the waiter, and with it its loop, is still there.
                token.run_sync_soon(granted.set)
