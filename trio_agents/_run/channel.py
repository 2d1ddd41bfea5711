"""The way from a run's producers to its one reader.

It is a queue with two ways of holding a producer back.

*Room.* A producer queues its event first, and waits afterwards if the queue is full.
So cancelling a producer never loses an event.
The price is that the queue can exceed `CAPACITY`, by what each producer adds before it next waits.

*Barriers.* An event that announces an effect holds its producer until the reader is past it.
"Past it" means that the reader has taken the event and asked for another.
A reader who leaves on such an event therefore stops the effect from ever starting.

Why not a memory channel: it has no barriers, and it gives way to the scheduler twice for each
event, which costs more than decoding a token. This one gives way once for each batch: the producers
run until the queue is full, and the reader until it is empty.
"""

from collections import deque

import trio
from trio.lowlevel import ParkingLot, checkpoint_if_cancelled

from trio_agents._format.events import Event

CAPACITY = 64


class Channel:
    """A bounded queue of events, some of which hold their producer until they are passed."""

    def __init__(self) -> None:
        self.events: deque[Event] = deque()
        self.barriers: deque[tuple[Event, trio.Event]] = deque()
        """The announcements that are still in the queue, each with what its producer waits on."""
        self.taken: trio.Event | None = None
        """The barrier of the event that the reader has now. Its next read opens it."""
        self._reader = ParkingLot()
        self.producers = ParkingLot()
        self.closed = False

    def put(self, event: Event) -> bool:
        """Queue ``event``, and say whether the producer must now `wait_for_room`."""
        if self.closed:
            return False
        if not self.events and self._reader:  # who sleeps only while there are none
            self._reader.unpark()
        self.events.append(event)
        return len(self.events) >= CAPACITY

    async def wait_for_room(self) -> None:
        """Wait until the reader has emptied the queue."""
        await self.producers.park()

    async def announce(self, event: Event) -> None:
        """Queue ``event``, and wait until the reader has taken it and asked for the next."""
        if self.closed:
            return
        passed = trio.Event()
        self.barriers.append((event, passed))
        self.put(event)
        await passed.wait()

    async def receive(self) -> Event:
        """Take the next event. Raises `trio.ClosedResourceError` once the channel is closed."""
        # A cancelled reader has not asked for anything, so this comes before the release.
        await checkpoint_if_cancelled()
        if self.taken is not None:
            self.taken.set()
            self.taken = None
        while not self.events:
            if self.closed:
                raise trio.ClosedResourceError("The session's block has ended.")
            if self.producers:
                self.producers.unpark_all()
            await self._reader.park()
        return self.take_nowait()

    def take_nowait(self) -> Event:
        """Take the next event, which must be there. The last one's barrier must be open."""
        event = self.events.popleft()
        if self.barriers and self.barriers[0][0] is event:
            self.taken = self.barriers[0][1]  # first, so that a `close` in any thread finds it
            self.barriers.popleft()
        return event

    def close(self) -> None:
        """Discard events from now on, and let every waiter go. Cancel the producers first."""
        self.closed = True
        self.events.clear()
        for _, passed in self.barriers:
            passed.set()
        self.barriers.clear()
        if self.taken is not None:
            self.taken.set()
        self.producers.unpark_all()
        self._reader.unpark_all()
