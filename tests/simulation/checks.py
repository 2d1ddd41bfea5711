"""What must be true.

A crash or a long outage may come between an effect and its commit, and nobody can close that gap.
So what happened just before one is *in doubt*, and all else is *sure*.
"""

import math
from collections import Counter, defaultdict

import trio

from tests.simulation import flows
from tests.simulation.machines import query
from tests.simulation.models import INPUT_TOKENS, faults_in, results_in
from tests.simulation.world import PASSWORD, RUDE, TRAIL, Broken, sight_of
from trio_agents import (
    BudgetExceeded,
    Completed,
    Failed,
    OutputError,
    Paused,
    ProviderError,
    RequestFinished,
    StageFinished,
    StageStarted,
    Token,
)
from trio_agents._format.snapshot import contents_of
from trio_agents._values.continuation import INTERRUPTED, NOT_RUN
from trio_agents.messages import UserMessage
from trio_agents.middleware import Blocked
from trio_agents.store import DatabaseFault, LeaseLost, Stopped
from trio_agents.store._turns import Outdated

_HARMLESS = {"cancel", "pause", "deploy", "message", "short outage", "copy", "late copy", "rival"}
_DISASTERS = {"crash", "long outage"}


def _is_sure(effect):
    return effect.finished is not None and effect.process.could_save(effect.finished)


def nothing_is_done_twice(scenario):
    world = scenario.world
    done, keys_of_ticket, keys_of_step = set(), {}, defaultdict(set)
    for effect in world.effects:
        what = f"{effect.task.name} {effect.name}"
        # Regenerating goes back to the last request, and so repeats it and the functions after it.
        if effect.kind == "tool" or not effect.task.is_regenerated:
            world.expect(effect.key not in done, f"{what} had finished, and ran again")
        if _is_sure(effect) and effect.kind != "summary":
            done.add(effect.key)
        if effect.ticket is not None:
            first = keys_of_ticket.setdefault(effect.ticket, effect.key)
            world.expect(first == effect.key, f"{what} ran again under another key")
        if effect.kind in ("tool", "function"):
            keys_of_step[effect.task, effect.name, effect.kind].add(effect.key)
    times = flows.times(scenario.design)
    for (task, name, kind), keys in keys_of_step.items():
        # A blocked input leaves nothing behind, so a copy of its post starts afresh.
        is_excused = kind == "function" and (task.is_regenerated or task.is_rude)
        most = times[name.partition(".")[0]]
        world.expect(
            len(keys) <= most or is_excused, f"{task.name} {name} ran under {len(keys)} keys"
        )


def approved_calls_run(scenario):
    """Before the user's next task begins, unless something else has come between."""
    world = scenario.world
    if not flows.is_certain(scenario.design) or scenario.budget or scenario.design.has("loop"):
        return
    for owner, ticket, is_question, line in world.approvals:
        tasks = [task for task in world.tasks.values() if task.owner == owner]
        end = min((t.began for t in tasks if t.began and t.began > line), default=None)
        between = {kind for at, kind in scenario.mishaps.lines.items() if line < at < (end or 0)}
        # A tool that has asked is under way, and may be cut short as any other.
        if end is not None and between <= (set() if is_question else _HARMLESS):
            has_run = any(effect.ticket == ticket for effect in world.effects)
            world.expect(has_run, f"{ticket} was approved, and never ran")


def models_are_told_the_truth(scenario):
    world = scenario.world
    effects = defaultdict(list)
    for effect in world.effects:
        effects[effect.ticket].append(effect)
    for ticket, result, line in world.told:
        so_far = [effect for effect in effects[ticket] if effect.began <= line]
        if result.text.startswith("Did "):
            is_true = result.text.startswith(f"Did {ticket}.") and any(e.finished for e in so_far)
        elif result.text.startswith("Saw "):
            is_true = result.text == sight_of(ticket) and world.verdicts.get(ticket)
        elif result.text.startswith("The page could not"):
            is_true = world.verdicts.get(ticket) is False
        elif result.text == NOT_RUN or "denied" in result.text:
            is_true = not effects[ticket]
        else:
            is_true = result.text != INTERRUPTED or not any(map(_is_sure, so_far))
        world.expect(is_true, f"of {ticket}, a model was told {result.text!r:.50}")


def transcript_is_whole(scenario, owner, messages):
    """Every message that was accepted is in it once, in order."""
    world = scenario.world
    for fault in faults_in([m for m in messages if RUDE not in getattr(m, "text", "")]):
        world.expect(False, f"{owner}'s transcript has {fault}")
    world.told += [(*each, len(world.history)) for each in results_in(messages)]
    if scenario.is_guarded:
        world.expect(PASSWORD not in repr(messages), f"{owner}'s transcript has the password")
    said = [message.text for message in messages if isinstance(message, UserMessage)]
    said = list(_by_task(scenario, said))
    tasks = [task for task in world.tasks.values() if task.owner == owner]
    strangers = set(said) & world.tasks.keys() - {t.name for t in tasks if not t.is_edited_away}
    world.expect(not strangers, f"{owner}'s transcript has {sorted(strangers)}")
    expected, required = [], []
    for task in sorted(tasks, key=lambda task: task.began or 0):
        notes = [note for note in task.notes if RUDE not in note.text and not task.is_edited_away]
        required += [n.text for n in notes if n.is_accepted]
        world.expect(said.count(task.name) <= 1, f"{owner}'s transcript has {task.name} twice")
        if task.began and not task.is_edited_away:
            expected += [task.name, *[note.text for note in notes]]
            required += [task.name] * flows.is_all_talk(scenario.design)
    found = [text for text in said if text in expected]
    world.expect(found == sorted(found, key=expected.index), f"{owner}'s are out of order: {found}")
    if scenario.has_store or not scenario.compacts:
        missing = [text for text in required if text not in said]
        world.expect(not missing, f"{owner}'s transcript lacks {missing}")


def _by_task(scenario, texts):
    """With each input as its task's name. That of a loop's later round is not the user's again."""
    first = {}
    for at, text in enumerate(texts):
        trail = TRAIL.match(text)
        if trail is None:
            yield text
        elif first.setdefault(trail[1], text) == text or not scenario.design.has("loop"):
            yield trail[1]
        else:
            scenario.world.expect(text not in texts[:at], f"a transcript has {text!r} twice")


def usage_is_what_was_counted(scenario, owner, usage):
    world, requests = scenario.world, _requests_of(scenario, owner)
    requests_are_counted(scenario, owner, usage)
    least = sum(effect.tokens for effect in requests if _is_sure(effect))
    most = sum(effect.tokens for effect in requests)
    fault = f"{owner} has spent {usage.output_tokens} tokens, and not {least} to {most}"
    world.expect(least <= usage.output_tokens <= most, fault)
    calls = [e for e in world.effects if e.kind == "tool" and e.task.owner == owner]
    least = sum(map(_is_sure, calls)) if scenario.mishaps.happened & _DISASTERS else len(calls)
    most = len(calls)
    # A call that was denied counts as well.
    if not flows.calls_are_effects(scenario.design) or not all(world.verdicts.values()):
        least, most = sum(map(_is_sure, calls)), math.inf
    fault = f"{owner} has made {usage.tool_calls} calls, and not {least} to {most}"
    world.expect(least <= usage.tool_calls <= most, fault)
    if scenario.is_priced:
        tokens = usage.input_tokens + usage.output_tokens
        world.expect((usage.cost or 0) == tokens, f"{owner}'s {tokens} tokens cost {usage.cost}")
    by_model = sum(each.requests for each in usage.by_model.values())
    world.expect(by_model == usage.requests, f"{owner}'s models do not add up")


def requests_are_counted(scenario, owner, usage, is_counted_first=False):
    """A quota counts a request first, so a crash may leave one counted that was never sent."""
    requests = _requests_of(scenario, owner)
    least = most = len(requests)
    if scenario.mishaps.happened & _DISASTERS:
        least = sum(map(_is_sure, requests))
        most = math.inf if is_counted_first else most
    fault = f"{owner} has spent {usage.requests} requests, and not {least} to {most}"
    scenario.world.expect(least <= usage.requests <= most, fault)


def _requests_of(scenario, owner):
    requests = [each for each in scenario.world.effects if each.kind in ("request", "summary")]
    return [each for each in requests if each.task.owner == owner]


def budgets_hold(scenario):
    if scenario.budget is None:
        return
    limits = {"request": scenario.budget.requests, "tool": scenario.budget.tool_calls}
    sure = [e for e in scenario.world.effects if _is_sure(e) and not e.task.is_regenerated]
    for (_, kind), count in Counter((effect.run, effect.kind) for effect in sure).items():
        scenario.world.expect(count <= (limits.get(kind) or count), f"a run made {count} {kind}s")
    # Tokens are known too late to stop an agent's last request, but all before it left some room.
    spent, latest = Counter(), Counter()
    for effect in sure:
        if effect.kind == "request":
            invocation = effect.run, effect.key[0]
            spent[effect.run] += latest[invocation]
            latest[invocation] = INPUT_TOKENS + effect.tokens
    most = max(spent.values(), default=0)
    limit = scenario.budget.tokens or scenario.budget.cost or math.inf  # a token costs a dollar
    scenario.world.expect(most < limit, f"{most} tokens left room")


def errors_have_causes(scenario):
    happened, design = scenario.mishaps.happened, scenario.design
    causes = {
        ProviderError: happened & {"cut stream", "provider error"},
        OutputError: "invalid answer" in happened,
        Broken: "broken effect" in happened,
        Blocked: "rude message" in happened,
        Stopped: "stop" in happened or scenario.way == "served chat",
        DatabaseFault | LeaseLost: "long outage" in happened,
        Outdated: scenario.reshapes and "deploy" in happened,  # in a process from before it
        BudgetExceeded: scenario.budget or design.has("loop"),
        trio.TooSlowError: design.has("timeout"),
    }
    errors = list(scenario.world.errors)
    for error in errors:
        if isinstance(error, ExceptionGroup):
            errors += error.exceptions
        else:
            has_cause = any(isinstance(error, kind) and why for kind, why in causes.items())
            scenario.world.expect(has_cause, f"nothing explains {error!r:.300}")


def nothing_is_left(scenario):
    world = scenario.world
    world.expect(not world.running, "an effect is left running")
    world.expect(not scenario.connections, "a tool set is left open")
    if scenario.has_store and not scenario.mishaps.happened & _DISASTERS:
        held = query("SELECT text FROM trio_agents_keys WHERE expires > unix_time()")
        world.expect(not held, f"a lease is left on {held}")


AFTERWARDS = [
    nothing_is_done_twice,
    approved_calls_run,
    models_are_told_the_truth,
    budgets_hold,
    errors_have_causes,
    nothing_is_left,
]


# What users check as they go.


def output_is_right(scenario, task, text):
    """However it was interrupted and resumed. ``text`` is the output, or all that a page shows."""
    trails = {trail[0] for trail in TRAIL.finditer(text)}
    is_right = trails & flows.outputs(scenario.design, task.text)
    scenario.world.expect(is_right, f"{task.name} was answered with {text!r:.80}")


def store_has_the_snapshot(world, stored, given):
    """The changes that it was given, step by step, add up to the whole."""
    ours, theirs = contents_of(given).parts, contents_of(stored).parts if stored else {}
    differing = [(ours.get(at), theirs.get(at)) for at in {**ours, **theirs}]
    differing = [pair for pair in differing if pair[0] != pair[1]]
    world.expect(not differing, f"the reader's snapshot and the store's differ: {differing}")


def events_are_nested(world, events):
    """One last event, and every other between its own stage's start and finish."""
    *earlier, _ = events
    running, seen = {}, set()
    for event in earlier:
        world.expect(not isinstance(event, Completed | Failed | Paused), "a run ended twice")
        if isinstance(event, StageStarted):
            # A store may first finish the decided calls of the run before.
            seen = seen if running else set()
            world.expect(event.path not in seen, f"two stages have the path {event.path}")
            seen.add(event.path)
            running[event.path] = []
        if event.path not in running:
            world.expect(False, f"{event!r:.100} is outside its stage")
            return
        running[event.path].append(event)
        if isinstance(event, StageFinished):
            own = running.pop(event.path)
            below = [path for path in running if path[: len(event.path)] == event.path]
            world.expect(not below, f"{below} outlived {event.path}")
            text = "".join(each.text for each in own if isinstance(each, Token))
            has_answered = any(isinstance(each, RequestFinished) for each in own)
            if event.outcome == "completed" and has_answered and text:
                world.expect(text.endswith(event.output), f"{event.path} gave what it never said")
    world.expect(not running, f"{list(running)} never finished")
