"""Deadlines for the many short waits of one stream.

A cancel scope around each wait would cost more than decoding the token that ends it. One scope
around them all would also count the time in between, when the stream waits for its reader. So a
task sleeps until the deadline that it last saw, and then looks at how things stand.
"""

import trio


class Watchdog:
    """Deadlines must not move back, since an earlier one would not wake the task."""

    def __init__(self, deadline: float) -> None:
        self._deadline = deadline
        self._is_waiting = False
        self._between_waits = trio.lowlevel.ParkingLot()

    def begin_wait(self, deadline: float) -> None:
        self._deadline = deadline
        self._is_waiting = True
        if self._between_waits:
            self._between_waits.unpark()

    def end_wait(self) -> None:
        self._is_waiting = False

    async def wait_until_late(self) -> None:
        """Return once a wait has outlasted its deadline."""
        while True:
            if trio.current_time() < self._deadline:
                await trio.sleep_until(self._deadline)
            elif self._is_waiting:
                return
            else:
                await self._between_waits.park()
