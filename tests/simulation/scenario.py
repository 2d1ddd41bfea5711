"""From a seed to its verdict."""

import contextlib
import contextvars
import logging
import random
import traceback
from unittest import mock

import attrs
import trio
import trio.testing

from tests.simulation import checks, flows, machines, served
from tests.simulation.chats import LINGER, PAGES, ChatUser, make_chat
from tests.simulation.mishaps import Mishaps
from tests.simulation.models import Summariser
from tests.simulation.served import ServedUser
from tests.simulation.ways import SessionUser, StoreUser
from tests.simulation.world import PASSWORD, RUDE, Broken, Endless, World
from tests.support.helpers import no_task_left
from trio_agents import Budget, ProviderError
from trio_agents._services import prices
from trio_agents.middleware import Blocked, Compaction, Guard, Prices
from trio_agents.store import _database
from trio_agents.web._page_tool import is_the_pages

WAYS = {
    "session": SessionUser,
    "store": StoreUser,
    "serving block": ServedUser,
    "chat": ChatUser,
    "served chat": ChatUser,
}
_SHARES = 5, 2, 1, 1, 1  # a session takes a fifth of the time of a served chat
_SHOWN = "protocol", "is_guarded", "has_view", "compacts", "budget", "has_quota", "reshapes"
_LONGEST_SECONDS = 3000
_SHORT_HISTORY = 40
_A_DOLLAR_A_TOKEN = {"input_mtok": 10**6, "output_mtok": 10**6}


class Scenario:
    """All that a seed decides beforehand, and the processes that come and go."""

    failures = (ProviderError, Broken, trio.TooSlowError)
    """What ``retry`` and ``catch`` are for."""

    def __init__(self, seed):
        self.world = World(dice := random.Random(seed))
        self.mishaps = Mishaps(self.world)
        self.way = dice.choices(list(WAYS), _SHARES)[0]
        self.protocol = dice.choice(list(PAGES)) if "chat" in self.way else None
        self.is_served = "serv" in self.way
        self.has_store = self.way != "session"
        designer = flows.Designer(dice)
        self.design = designer.flow_of_at_most(dice.choices([4, 6, 10, 20], [14, 8, 3, 1])[0])
        if self.protocol and not flows.holds_conversation(self.design):
            self.design = designer.part("sequence", self.design, designer.agent())
        self.is_guarded = dice.random() < 0.2
        self.has_view = bool(self.protocol) and dice.random() < 0.2
        self.hides_password = self.is_guarded or self.has_view
        self.compacts = dice.choice([None, None, None, None, "by dropping", "by a summary"])
        self.budget = None
        if dice.random() < 0.15:
            requests, calls = dice.randint(1, 6), dice.randint(1, 6)
            counted = Budget(requests=requests, tool_calls=calls)
            measured = Budget(**{dice.choice(["tokens", "cost"]): requests + calls})
            self.budget = dice.choice([counted, measured])
        self.is_priced = bool(self.budget and self.budget.cost)
        if self.is_priced:
            prices._load()  # or a thread would, and meanwhile the clock would jump to the end
        self.has_quota = self.has_store and dice.random() < 0.1
        self.reshapes = self.is_served and dice.random() < 0.3
        """Whether a deploy brings a flow of another shape."""
        self.approver = self._approve if dice.random() < 0.15 else None
        self.reader_delay = dice.choice([0, 0, 0, 0.01])
        self.latency = dice.choice([0, 0, 0.005])
        self.drain = dice.choice([0.2, 20])
        self.connections = set()
        """Those that tool sets have open."""
        self._processes = []
        self._started = 0

    def __str__(self):
        chosen = [f"{name}={getattr(self, name)}" for name in _SHOWN if getattr(self, name)]
        return ", ".join([f"{self.design} in a {self.way}", *chosen])

    async def play(self):
        dice = self.world.random
        with no_task_left(), trio.fail_after(_LONGEST_SECONDS):
            async with trio.open_nursery() as self.nursery:
                self._processes = [self._start_process() for _ in range(dice.choice([1, 2]))]
                ann, bob = users = [WAYS[self.way](self, name) for name in ("ann", "bob")]
                async with trio.open_nursery() as visits:
                    visits.start_soon(
                        ann.visit, dice.choice([[3], [3], [3, 0], [3, 0], [0, 3], [1, 1]])
                    )
                    visits.start_soon(bob.visit, dice.choice([[], [], [], [0], [1]]))
                await self._calm_down(users)
                for user in users:
                    checks.transcript_is_whole(self, user.name, await user.transcript())
                    checks.usage_is_what_was_counted(self, user.name, await user.usage())
                    if self.has_quota:
                        spent = await self.some_process().store.spent(user.name)
                        checks.requests_are_counted(self, user.name, spent, is_counted_first=True)
                for process in self._processes:
                    process.is_leaving.set()
            if self.is_served:
                await served.check_that_logs_expire(self.world, self.serve(self._processes[0]))
        for check in checks.AFTERWARDS:
            check(self)

    async def _calm_down(self, users):
        """Whatever has happened, each user can go on. That also brings their usage up to date."""
        self.mishaps.calm_down()
        if not all(process.has_database for process in self._processes):
            await trio.sleep(machines.LONG_OUTAGE)
        for user in users:
            # A message that comes as a served run ends is left for the next.
            has_sent = self.is_served and self.mishaps.happened & {"message", "interruption"}
            if user.outcome not in (None, "completed") or (user.outcome and has_sent):
                await user.see_through(self.world.new_task(user.name, 0), is_patient=True)
                may_fail = self.budget or self.design.has("loop", "timeout")
                self.world.expect(user.outcome == "completed" or may_fail, f"{user.name} is stuck")

    # Processes

    def some_process(self):
        return self.world.random.choice(self._processes)

    def _start_process(self):
        self._started += 1
        process = machines.Process(f"p{self._started}", self.world, self.latency)
        process.flow = flows.Builder(self, process).build(self.design)
        if self.reshapes and "deploy" in self.mishaps.happened:
            process.flow, process.earlier = process.flow.timeout(600), [process.flow]
        if self.protocol:
            process.chat = make_chat(self, process)
        if self.is_served:
            # A crash strikes in the task of some run, of which the next process is no part.
            contextvars.Context().run(self.nursery.start_soon, served.host, process, self.serve)
        return process

    def serve(self, process):
        if self.protocol:
            return process.chat.serve(linger=LINGER, drain=self.drain)
        options = {"earlier": process.earlier, "approver": self.approver, **self.options(process)}
        return process.store.serve(process.flow, drain=self.drain, **options)

    def endanger(self, process, nursery):
        """For as long as ``nursery`` is open, something may happen to ``process``."""

        def lurk(kind, action):
            def strike():
                if process in self._processes and self.mishaps.is_possible:
                    self.mishaps.happen(process.name, kind)
                    action()

            if self.mishaps.is_due(kind):
                nursery.start_soon(self.world.at_some_moment, strike)

        lurk("crash", lambda: self._crash(process))
        lurk("deploy", lambda: self._deploy(process))
        if self.has_store:
            lurk("short outage", lambda: process.lose_database(machines.SHORT_OUTAGE))
            lurk("long outage", lambda: process.lose_database(machines.LONG_OUTAGE))

    def _crash(self, process):
        process.crash()
        self._processes[self._processes.index(process)] = self._start_process()

    def _deploy(self, process):
        process.is_leaving.set()
        self._processes[self._processes.index(process)] = self._start_process()

    # The options of a run

    def options(self, process):
        middleware = []
        if self.is_guarded:
            middleware.append(Guard(input=_refuse_the_rude, output=_hide_password))
        if self.compacts:
            summary = Summariser(self, process) if "summary" in self.compacts else None
            middleware.append(Compaction(80, summary=summary))
        if self.is_priced:
            names = [Summariser.name, *(part.name for part in self.design.walk())]
            middleware.append(Prices(dict.fromkeys(names, _A_DOLLAR_A_TOKEN)))
        if self.has_quota:
            middleware.append(process.store.quota(Budget(requests=1000), per="month"))
        return {"middleware": middleware, "budget": self.budget}

    async def _approve(self, call):
        await trio.sleep(0.2)
        verdict = self.world.random.choice([self.world.verdict(call.arguments), None])
        return None if verdict and is_the_pages(call) else verdict


def _refuse_the_rude(text):
    if RUDE in text:
        raise Blocked("Be polite.")


def _hide_password(text):
    return text.replace(PASSWORD, "***")


@attrs.frozen
class Verdict:
    seed: int
    scenario: str
    history: list[str]
    faults: list[str]

    def report(self, lines=_SHORT_HISTORY):
        """The faults, and the history up to the first of them."""
        end = next((at for at, line in enumerate(self.history) if "!!!!" in line), None)
        history = self.history[:end][-lines:] if lines else self.history
        faults = [f"Fault: {fault}" for fault in dict.fromkeys(self.faults)][:5]
        return "\n".join([f"Seed {self.seed}: {self.scenario}", *history, *faults, ""])


def simulate(seed):
    scenario = Scenario(seed)
    machines.empty_database()
    with _seeded(seed), _hearing_the_log():
        try:
            trio.run(scenario.play, clock=trio.testing.MockClock(autojump_threshold=0))
        except (Exception, BaseExceptionGroup, Endless):
            scenario.world.expect(False, traceback.format_exc(-6))
    return Verdict(seed, str(scenario), scenario.world.history, scenario.world.faults)


@contextlib.contextmanager
def _seeded(seed):
    """Seed Trio's scheduler, the library's ids, and its waits before a retry."""
    scheduler = {"_ALLOW_DETERMINISTIC_SCHEDULING": True, "_r": random.Random(seed)}
    with (
        mock.patch.multiple(trio._core._run, **scheduler),
        mock.patch.object(_database, "PATIENCE_SECONDS", machines.PATIENCE),
        mock.patch("os.urandom", random.Random(seed).randbytes),
        mock.patch("random.uniform", random.Random(seed).uniform),
    ):
        yield


@contextlib.contextmanager
def _hearing_the_log():
    """A response logs its run's failure, and does not raise it."""

    class Handler(logging.Handler):
        def emit(self, record):
            error = record.exc_info and record.exc_info[1]
            if error:
                machines.CURRENT.get().report(error)

    logger = logging.getLogger("trio_agents")
    with mock.patch.multiple(logger, handlers=[Handler()], propagate=False):
        yield
