"""All that is outside the library, and that no crash takes back.

The world only takes notes, and `checks` reads them afterwards. What can be judged on the spot goes
through `World.expect`, which does not raise: the flow might have a ``catch``.

Each user's message is a *task*, such as ``ann1``. A value that passes through the flow is a
*trail*, such as ``ann1:3f2a``, which names its task and digests the way that it has come. So any
stage knows what it works for, with no help from the library.
"""

import contextlib
import math
import re
import zlib
from collections import Counter, defaultdict
from contextvars import ContextVar

import attrs
import trio

SECRET = "SECRET"
"""Is in each tool's result, and in all that an inner stage says."""
PASSWORD = "hunter2"
"""Is in answers, if a guard or a view is there to take it out."""
RUDE = "RUDE"
"""Is in the messages that a guard blocks."""
TRAIL = re.compile(r"\b([a-z]+\d+):\w+")
TICKET = re.compile(r"#\d+")

ANNOUNCED: ContextVar[Counter | None] = ContextVar("announced", default=None)
"""Under a reader, the announcements that it has gone past, less the effects that have started."""

_MOST_STEPS = 20_000


class Broken(Exception):
    """An effect has failed."""


class Endless(BaseException):
    """The history does not end. No stage can catch this."""


def passed_on(name, *values):
    """The trail that the stage ``name`` gives for these."""
    trails = [TRAIL.search(value) for value in values]
    digest = zlib.crc32(repr([name, *[trail[0] for trail in trails]]).encode())
    return f"{trails[0][1]}:{digest % 0x10000:04x}"


@attrs.define(eq=False)
class Task:
    name: str
    owner: str
    is_rude: bool
    turns: int
    """How much of its plan each agent carries out for it."""
    began: int | None = None
    """The line of the history at which its first effect started. By then it is stored."""
    notes: list["Note"] = attrs.Factory(list)
    is_stopped: bool = False
    is_regenerated: bool = False
    is_edited_away: bool = False

    @property
    def text(self):
        return f"{self.name}:0 {RUDE}" if self.is_rude else f"{self.name}:0"


@attrs.define
class Note:
    """A message that was sent to a run under way."""

    text: str
    process: object = None
    """For one that a session has taken, the process that then has to store it."""
    time: float = attrs.Factory(trio.current_time)
    is_stored: bool = False

    @property
    def is_accepted(self):
        return self.is_stored or (self.process is not None and self.process.could_save(self.time))


@attrs.define(eq=False)
class Effect:
    kind: str
    """``"request"``, ``"summary"``, ``"tool"`` or ``"function"``."""
    name: str
    """What it is to the flow, such as one call in an agent's plan."""
    ticket: str | None
    """The number that the model gave the call."""
    key: object
    task: Task
    run: str
    process: object
    began: int
    finished: float | None = None
    tokens: int = 0


class World:
    def __init__(self, random):
        self.random = random
        self.history = []
        self.faults = []
        self.tasks = {}
        self.effects = []
        self.running = set()
        self.verdicts = {}
        """For each ticket or question, whether its user approves. Nobody changes their mind."""
        self.approvals = []
        """For each that a store has taken: the owner, the ticket, if it is a question, the line."""
        self.told = []
        """The ticket, its result and the line, for each result that a model was shown."""
        self.heard = {}
        """For each invocation of an agent, what it had been told by its last request."""
        self.errors = []
        self.tickets = 0
        self._steps = 0
        self._alarms = defaultdict(list)

    def log(self, who, what):
        """Add a line to the history, and give its number."""
        self.history.append(f"{trio.current_time():7.2f}  {who:<4} {what}")
        return len(self.history)

    def expect(self, is_true, fault):
        if not is_true:
            self.faults.append(fault)
            self.history.append(f"{'':>7}  !!!! {fault}")

    def new_task(self, owner, turns, is_rude=False):
        name = f"{owner}{sum(task.owner == owner for task in self.tasks.values()) + 1}"
        self.tasks[name] = Task(name, owner, is_rude, turns)
        return self.tasks[name]

    def verdict(self, arguments):
        """Whether the user approves of the call or the question that has these arguments."""
        subject = subject_of(arguments.get("input") or arguments["question"])
        return self.verdicts.setdefault(subject, self.random.random() < 0.75)

    # Moments

    def step(self):
        """Something is about to happen, or just has: a transaction, a token, an effect."""
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise Endless
        for action in self._alarms.pop(self._steps, ()):
            action()

    async def at_some_moment(self, action=lambda: None):
        """Call ``action`` after a few steps, in the very task that takes the last, or in a lull."""

        def ring():
            if not lull.cancel_called and is_waiting:
                lull.cancel()
                action()

        is_waiting = True
        self._alarms[self._steps + self.random.randint(1, self.random.choice([8, 40]))].append(ring)
        try:
            with trio.CancelScope() as lull:
                await trio.sleep(self.random.choice([0.05, 0.25, 0.55, 1.25]))
                ring()
        finally:
            is_waiting = False

    # Effects

    @contextlib.asynccontextmanager
    async def effect(self, process, ctx, kind, name, text, key=None):
        """The block is the effect. ``text`` has its trail and, if it is a call, its ticket."""
        await process.check_is_alive()
        task = self.tasks[TRAIL.search(text)[1]]
        ticket = subject_of(text) if kind == "tool" else None
        label = " ".join(filter(None, [task.name, name, ticket]))
        began = self.log(process.name, f"{label} starts")
        if kind != "summary":
            task.began = task.began or began
        key = key or ctx.idempotency_key
        effect = Effect(kind, name, ticket, key, task, ctx.run_id, process, began)
        self.expect(ctx.owner == task.owner, f"{label} runs for {ctx.owner}")
        is_cancelled = trio.current_effective_deadline() == -math.inf
        self.expect(not is_cancelled, f"{label} started though it was cancelled")
        self.expect(
            not task.is_stopped or kind == "summary", f"{label} started though it was stopped"
        )
        announced = ANNOUNCED.get()
        if announced is not None and kind in ("request", "tool"):
            agent = ctx.path if kind == "request" else ctx.path[:-1]
            announced[kind, agent] -= 1
            self.expect(announced[kind, agent] >= 0, f"{label} did not wait for the reader")
        self.effects.append(effect)
        self.running.add(effect)
        try:
            self.step()
            yield effect
            await process.check_is_alive()
        except BaseException as error:
            if process.is_alive:
                self.log(process.name, f"{label} ends with {type(error).__name__}")
                is_paused = isinstance(error, trio.Cancelled) and ctx.is_pausing
                self.expect(not is_paused, f"a pause cancelled {label} while it worked")
            raise
        else:
            effect.finished = trio.current_time()
            self.log(process.name, f"{label} finishes")
            self.step()
        finally:
            self.running.remove(effect)

    def expect_nothing_running(self, owner, when):
        left = [e.name for e in self.running if e.task.owner == owner and e.process.is_in_touch]
        self.expect(not left, f"{when}, {sorted(left)} went on")


def subject_of(text):
    """The ticket in ``text`` or, if it has none, all of it."""
    ticket = TICKET.search(text)
    return ticket[0] if ticket else text


def sight_of(text):
    """What a page answers to the call of ``look`` whose ticket is in ``text``."""
    return f"Saw {subject_of(text)}."
