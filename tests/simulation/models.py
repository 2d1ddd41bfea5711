"""A model that follows a plan, and looks at every request as a provider would.

It remembers nothing, and tells from the conversation how far it has got. So if the library loses a
finished call, the model makes it again, as a real one would.
"""

import json
import re

import attrs
import trio

from tests.simulation.world import PASSWORD, RUDE, SECRET, TICKET, TRAIL, passed_on
from trio_agents import Context, IncompleteResponse, ProviderError, Reply, ToolCall, Usage
from trio_agents.messages import AssistantMessage, Thinking, ToolMessage, UserMessage
from trio_agents.models import CallDelta, ReasoningDelta, TextDelta

INPUT_TOKENS = 1
INVALID = "Gibberish"
_HELPER = re.compile(r"as the task (\S+)\. ")


@attrs.define(eq=False)
class Model:
    scenario: object
    process: object
    part: object
    """The agent, whose ``plan`` has the tools to call in each turn."""
    is_inner: bool
    retries = 1

    @property
    def provider(self):
        return self.part.provider

    @property
    def name(self):
        return self.part.name

    async def respond(self, request, emit):
        world, mishaps, ctx = self.scenario.world, self.scenario.mishaps, Context.current()
        messages = request.continuation.messages
        await self.process.check_is_alive()
        self._examine(request, ctx)
        asked = [at for at, message in enumerate(messages) if _is_task(message)]
        if not asked:
            raise ProviderError("There is no task.", status=400)
        task, *since = messages[asked[-1] :]
        key = ctx.idempotency_key, repr(messages)
        async with world.effect(self.process, ctx, "request", self.name, task.text, key) as effect:
            await trio.sleep(self.part.delay)
            if mishaps.strikes(self.name, "provider error"):
                raise ProviderError("Overloaded.", status=529, retryable=True)
            message = self._reply(task.text, since)
            deltas = list(_deltas(message))
            for delta in deltas:
                await emit(delta)
                world.step()
                await trio.lowlevel.checkpoint()
                if delta is deltas[1] and mishaps.strikes(self.name, "cut stream"):
                    raise IncompleteResponse("The stream was cut.", retryable=True)
            effect.tokens = len(deltas)
        usage = Usage(input_tokens=INPUT_TOKENS, output_tokens=effect.tokens)
        return Reply(message, "tool_calls" if message.tool_calls else "end", usage)

    def _reply(self, task, since):
        mishaps = self.scenario.mishaps
        secret = f" {SECRET}" * self.is_inner
        parts = [Thinking(f"Hmm{secret}.", native={"signed by": self.provider})]
        calls = self._calls(TRAIL.search(task)[0], since)
        if calls:
            # Some providers number the calls of each reply afresh.
            prefix = "call" if self.provider == "terse" else f"call{self.scenario.world.tickets}"
            parts += [ToolCall(*call, f"{prefix}_{at}") for at, call in enumerate(calls)]
        elif mishaps.strikes(self.name, "invalid answer"):
            parts.append(f"{INVALID} {len(self.scenario.world.history)}.")
        else:
            password = f" {PASSWORD}" * self.scenario.hides_password
            parts.append(f"{passed_on(self.name, task)} done{secret}{password}.")
        return AssistantMessage(parts, f"{self.provider}:{self.name}")

    def _calls(self, trail, since):
        """The next of the plan, as names and arguments."""
        world = self.scenario.world
        made = [call for message in since for call in getattr(message, "tool_calls", ())]
        turns = re.findall(rf"{self.name} turn (\d)", repr([call.arguments for call in made]))
        if not made and any(isinstance(message, UserMessage) for message in since):
            return []  # its calls may have been compacted away
        helper = since and _HELPER.search(repr(since[-1]))
        if helper and self.scenario.mishaps.strikes(self.name, "dropped helper"):
            return [("cancel_task", {"task": helper[1]})]
        turn = int(turns[-1]) + 1 if turns else 0
        plan = self.part.plan[: world.tasks[trail.partition(":")[0]].turns]
        if turn >= len(plan) or (made and not turns and self.scenario.compacts):
            return []
        calls = []
        for tool in plan[turn]:
            world.tickets += 1
            order = f"{trail} {self.name} turn {turn} #{world.tickets}"
            # A call that waits for the page is shown to it, from any depth.
            order += f" {SECRET}" * (self.is_inner and tool not in ("pay", "look"))
            calls.append((tool, {} if tool.startswith("transfer_to_") else {"input": order}))
        return calls

    def _examine(self, request, ctx):
        world, messages = self.scenario.world, request.continuation.messages
        for fault in faults_in(messages, self.provider):
            world.expect(False, f"{self.name} was sent {fault}")
        said = [message.text for message in messages if isinstance(message, UserMessage)]
        tasks = [TRAIL.search(message.text)[1] for message in messages if _is_task(message)]
        world.expect(all(t.startswith(ctx.owner) for t in tasks), f"{ctx.owner} was given {tasks}")
        # What it has been told in this run, it is told in every request.
        task = world.heard.setdefault(ctx.run_id, tasks[-1:])
        world.expect(tasks and tasks[-1:] == task, f"{self.name} was asked without its task")
        notes = [text for text in said if text.startswith(f"Note on {''.join(task)},")]
        earlier = world.heard.get(ctx.idempotency_key, [])
        world.expect(notes[: len(earlier)] == earlier, f"{self.name} lost one of {earlier}")
        world.heard[ctx.idempotency_key] = notes
        world.told += [(*each, len(world.history)) for each in results_in(messages)]


@attrs.define(eq=False)
class Summariser:
    """The model of `Compaction`. It works for a hook, and so is inner."""

    scenario: object
    process: object
    provider = "brief"
    name = "summary"

    async def respond(self, request, emit):
        world, ctx = self.scenario.world, Context.current()
        *_, task = (task for task in world.tasks.values() if task.owner == ctx.owner)
        async with world.effect(self.process, ctx, "summary", self.name, task.text) as effect:
            await emit(TextDelta(f"Much {SECRET}."))
            await trio.sleep(0.1)
            effect.tokens = 1
        return Reply(AssistantMessage(f"Much {SECRET}."), usage=Usage(output_tokens=1))


def faults_in(messages, provider=None):
    """Why a provider would refuse these. A `Continuation` sees that calls have their results."""
    if messages and not isinstance(messages[0], UserMessage):
        yield "a conversation that the user does not begin"
    if provider and isinstance(messages[-1], AssistantMessage):
        yield "its own words last"
    said = [message.text for message in messages if isinstance(message, UserMessage)]
    if any(RUDE in text for text in said):
        yield "a message that was blocked"
    notes = [text for text in said if text.startswith("Note on")]
    if len(set(notes)) < len(notes):
        yield f"a message twice: {notes}"
    for message in messages:
        parts = message.results if isinstance(message, ToolMessage) else message.parts
        if not parts:
            yield "an empty message"
        for part in parts:
            signer = isinstance(part, Thinking) and part.native and part.native["signed by"]
            if signer and provider not in (None, signer):
                yield f"thinking that {signer} has signed"


def results_in(messages):
    """Each call's ticket, and its result."""
    for at, message in enumerate(messages):
        for result in getattr(message, "results", ()):
            [call] = [call for call in messages[at - 1].tool_calls if call.id == result.call_id]
            ticket = TICKET.search(call.arguments.get("input", ""))
            if ticket and call.name not in ("helper", "errand"):
                yield ticket[0], result


def _is_task(message):
    return isinstance(message, UserMessage) and TRAIL.match(message.text)


def _deltas(message):
    for part in message.parts:
        if isinstance(part, Thinking):
            yield ReasoningDelta(part.text)
        elif isinstance(part, ToolCall):
            yield CallDelta(part.id, part.name, json.dumps(part.arguments))
        else:
            yield from map(TextDelta, re.findall(r"\s*[^\s.]+|\.", part.text))
