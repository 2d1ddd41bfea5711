"""The Agent Client Protocol: reading what an agent says in a turn, and being its client.

An agent runs its own tools, and need not ask first. So each call that it reports is held against
``access``, and one that needed permission and had none stops the run before the agent does more.

There is no I/O here, but to follow the links in a path.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import ClassVar
from urllib.parse import unquote

import attrs

from trio_agents import CompositionError, ContinuationError, Decision, ProviderError, ToolCall
from trio_agents._values.errors import CommandError, IncompleteResponse, Refusal
from trio_agents._values.requests import ReasoningDelta, TextDelta
from trio_agents._values.usage import NO_USAGE
from trio_agents.coding._clis.arguments import Arguments, CliOptions
from trio_agents.coding._clis.dialect import (
    JSON,
    MAX_OPEN_CALLS,
    Client,
    Dialect,
    Question,
    Report,
    Script,
)
from trio_agents.coding._clis.fields import at, count, mapping, mappings, text_of, tokens

VERSION = 1
LOOKS = ("read", "search", "think")
CHANGES = ("edit", "delete", "move")
"""The kinds of tool that change a file."""

_SIGN_IN = -32000
_RESUMING = ("session/resume", "session/load")
_OPENCODE_ASKS = {
    "read": ["bash", "edit"],
    "edit": ["bash"],
    "ask": ["bash", "edit", "webfetch", "websearch"],
}
_COUNTS = ("inputTokens", "outputTokens", "cachedReadTokens", "cachedWriteTokens")
# The protocol's own places for a path are all called "path". A tool's input has no fixed names.
_NAMES_A_PATH = re.compile(
    r"(path|file|file_?name|dir|directory|directories|folder|uri|glob|include)s?$"
    r"|^(source|src|from|destination|dest|dst|target|to|cwd|root)s?$",
    re.IGNORECASE,
)
# What an agent may take for another place: a home, a variable, a URL, or a glob's alternatives.
_EXPANDS = re.compile(r"(^|[{,])([~$]|\w+://)|[{,](/|\.\.)")


@attrs.define(eq=False, repr=False, slots=False)
class UpdateReader(Dialect):
    """What `Acp` and `Acpx` share: the agent's updates, and the end of its turn."""

    _is_prompted: bool = False  # what comes earlier is a banner, or history being replayed
    _can_resume: bool = True
    _reports_each_call: bool = False
    _said: list[str] = attrs.Factory(list)
    """Since the last tool call."""
    _details: dict[str, JSON] = attrs.Factory(dict)
    """What has been said of each open call: any one message may have only its id."""
    _verdicts: dict[str, bool] = attrs.Factory(dict)
    """Whether each call that was asked about was allowed. Its end may be reported twice."""

    @classmethod
    def check(cls, options: CliOptions) -> None:
        super().check(options)
        if not options.project_settings:
            raise CompositionError(
                f"{cls.executable} cannot honour project_settings=False: the protocol gives no say "
                "in what an agent reads. Leave it out, and put the agent's own flag in its command."
            )

    def preamble(self) -> str:
        # The protocol has a place for instructions, but most agents ignore that.
        return self._instructions_and_schema()

    def variables(self) -> dict[str, str]:
        is_opencode = any(program.startswith("opencode") for program in self.programs())
        if not is_opencode or self.options.access == "all":
            return {}
        # By default it asks for none of them.
        tools = _OPENCODE_ASKS[self.options.access]
        return {"OPENCODE_PERMISSION": json.dumps(dict.fromkeys(tools, "ask"))}

    def _remember(self, update: JSON) -> JSON:
        """Add ``update`` to what is known of its tool call, and return all of that."""
        id = update.get("toolCallId")
        if not isinstance(id, str):
            return update
        call = self._details.pop(id, {}) | {k: v for k, v in update.items() if v is not None}
        self._details[id] = call
        for known in (self._details, self._verdicts):
            if len(known) > MAX_OPEN_CALLS:
                del known[next(iter(known))]
        return call

    def _leaves_folder(self, paths: Iterable[str]) -> bool:
        return not all(_is_inside(path, self.folder) for path in paths)

    def _check(self, id: str, call: JSON) -> None:
        """Raise if ``call``, which has run, needed a permission that it did not have."""
        access, kind, verdict = self.options.access, call.get("kind"), self._verdicts.get(id)
        if access == "all" or verdict:
            return
        # A command that fails has run all the same, unless it failed by being denied.
        if call.get("status") != "completed" and (kind != "execute" or verdict is False):
            return
        if kind == "execute":
            raise self._stopped("ran a command without asking, or though it was denied")
        if kind in CHANGES and (
            access != "edit" or verdict is False or self._leaves_folder(paths_of(call))
        ):
            raise self._stopped("changed a file without asking, or though it was denied")

    def _stopped(self, deed: str) -> CommandError:
        return CommandError(
            f"{self.label} {deed}, so access={self.options.access!r} cannot be enforced on it, and "
            "it was stopped. Have it ask for permission, or choose access='all' and a sandbox=."
        )

    def _lost(self, reason: str) -> ContinuationError:
        return ContinuationError(
            f"{self.label} could not load this session ({reason:.500}). Pass "
            "continuation.portable() to start a new one from the messages."
        )

    def _update(self, update: JSON) -> Iterator[Report]:
        match update:
            case {"sessionUpdate": "agent_message_chunk", "content": {"text": str(text)}}:
                self._said.append(text)
                yield TextDelta(text)
            case {"sessionUpdate": "agent_thought_chunk", "content": {"text": str(text)}}:
                yield ReasoningDelta(text)
            case {"sessionUpdate": "tool_call", "toolCallId": str(id)}:
                if id not in self._details:  # a new call, though it may have an old one's id
                    self._verdicts.pop(id, None)
                yield from self._call(id, update)
                yield from self._progress(id, update)
            case {"sessionUpdate": "tool_call_update", "toolCallId": str(id)}:
                yield from self._progress(id, update)
            case {"sessionUpdate": "token_usage", "usage": dict(counts)}:
                self._reports_each_call = True
                spent = tokens(counts, *_COUNTS, "thoughtTokens")
                # Here, unlike at the turn's end, the input includes what was cached.
                spent = attrs.evolve(spent, input_tokens=count(counts, "inputTokens"))
                self.usage = (self.usage or NO_USAGE) + spent
            case {"sessionUpdate": "usage_update", "cost": {"currency": "USD", "amount": amount}}:
                # It is 0 for a model whose prices the agent lacks.
                if amount and (cost := self._cost_since(self.earlier, amount)) is not None:
                    self.usage = attrs.evolve(self.usage or NO_USAGE, cost=cost)

    def _call(self, id: str, call: JSON) -> Iterator[Report]:
        self._said.clear()
        if not self._is_ours(call):
            yield from self._started(id, str(call.get("kind") or "other"), arguments_of(call))

    def _holds_back(self, name: str) -> bool:
        # It may yet turn out to be ours.
        return super()._holds_back(name) or (self.relay is not None and name == "other")

    def _is_ours(self, call: JSON) -> bool:
        """The protocol does not say whose a tool is, so this goes by each agent's habit."""
        if self.relay is None or call.get("kind") not in (None, "other"):
            return False  # a model writes the title of a command
        server = self.relay.name
        if (named := at(call, "_meta", "gemini-cli", "mcp", "server_name")) is not None:
            return bool(named == server)
        starts = f"{server}_", f"mcp__{server}__"
        return call.get("title") in [start + tool for start in starts for tool in self.relay.tools]

    def _progress(self, id: str, call: JSON) -> Iterator[Report]:
        whole = self._remember(call)
        if call.get("status") not in ("completed", "failed"):
            return
        self._check(id, whole)
        del self._details[id]
        failed = call["status"] == "failed"
        text = text_of([item.get("content") for item in mappings(call.get("content"))])
        yield from self._finished(id, text or call.get("rawOutput"), failed)

    def _conclude(self, stop: object, counts: object) -> None:
        # An older agent gives the whole turn's counts here, and none of them includes another.
        if isinstance(counts, dict) and not self._reports_each_call:
            self.usage = attrs.evolve(
                tokens(counts, *_COUNTS, "thoughtTokens"),
                output_tokens=count(counts, "outputTokens", "thoughtTokens"),
                cost=(self.usage or NO_USAGE).cost,
            )
        if stop == "end_turn":
            for id, call in self._details.items():
                if call.get("status") == "in_progress":  # it was left to run in the background
                    self._check(id, call)
            self.answer = "".join(self._said)
            self.failure = None
        else:
            kind = Refusal if stop == "refusal" else IncompleteResponse
            self.failure = kind(f"its agent stopped for {stop!r}")


def arguments_of(call: JSON) -> JSON:
    """A tool call's title, and its input if the agent shows that."""
    title = {"title": call["title"]} if "title" in call else {}
    return title | mapping(call.get("rawInput"))


def paths_of(call: JSON) -> list[str]:
    """The files and folders that a tool call names."""
    paths = []
    unseen = [(key, call.get(key)) for key in ("locations", "content", "rawInput")]
    while unseen:
        key, value = unseen.pop()
        if isinstance(value, dict):
            unseen += value.items()
        elif isinstance(value, list):
            unseen += [(key, item) for item in value]
        elif isinstance(value, str):
            is_glob = key == "pattern" and "/" in value and "*" in value
            if is_glob or _NAMES_A_PATH.search(key):
                paths.append(value)
    return paths


def _is_inside(path: str, folder: str) -> bool:
    if path[:5].lower() == "file:":
        path = unquote(path[5:])
    if len(path) > 4096 or _EXPANDS.search(path):
        return False
    # A program may take out ".." before it follows links, or after.
    joined = os.path.join(folder, path)
    try:
        places = [os.path.realpath(each) for each in (joined, os.path.normpath(joined))]
    except (OSError, ValueError):
        return False
    return all(Path(place).is_relative_to(folder) for place in places)


def way_to_resume(capabilities: JSON) -> str | None:
    """The method with which an agent goes on in an earlier session, if it has one."""
    match capabilities:
        case {"sessionCapabilities": {"resume": resume}} if resume is not None:
            return "session/resume"
        case {"loadSession": loads} if loads:
            return "session/load"  # which also replays the session to us
    return None


class AcpDialect(Client, UpdateReader):
    """The client's side of version 1, for one turn. Our requests come in this order:

    1. ``initialize``;
    2. ``session/new``, or else ``session/resume`` or ``session/load``;
    3. ``session/set_config_option``, for the model and for the effort if they were chosen;
    4. ``session/prompt``, whose result ends the turn.

    Meanwhile the agent sends updates, and requests of its own. A request for permission that
    ``access`` does not settle is left in `question`.
    """

    executable = "an ACP agent"
    levels: ClassVar = {"read": LOOKS, "edit": (*LOOKS, *CHANGES), "all": (), "ask": LOOKS}
    """Here, the kinds of tool that are allowed inside the folder. With "all", any is, anywhere."""
    stamp = "acp"
    takes_tools = True

    _session_id = ""

    @property
    def label(self) -> str:
        return str(self.options.agent)

    def arguments(self) -> Arguments:
        return list(self.options.extra_args)

    # Our requests

    def cancel(self) -> bool:
        if self._method != "session/prompt":
            return False
        self._send(method="session/cancel", params={"sessionId": self._session_id})
        self.decide(None)
        return True

    def _turn(self) -> Script:
        # Offered no files and no terminal, an agent reads, writes and runs commands by itself.
        able: JSON = {"session": {"tokenUsage": {}}}
        hello = yield "initialize", {"protocolVersion": VERSION, "clientCapabilities": able}
        if hello.get("protocolVersion") != VERSION:
            raise CommandError(
                f"{self.label} speaks version {hello.get('protocolVersion')!r:.20} of the Agent "
                f"Client Protocol, and Acp speaks {VERSION}. Use another version of it."
            )
        resume = way_to_resume(mapping(hello.get("agentCapabilities")))
        self._can_resume = resume is not None
        place = {"cwd": self.folder, "mcpServers": self._servers()}
        if not self.earlier:
            state = yield "session/new", place
            if not isinstance(state.get("sessionId"), str):
                raise CommandError(f"{self.label} gave its session no id. Check its version.")
            self._session_id = state["sessionId"]
        elif resume is None:
            raise self._lost("it resumes none")
        else:
            self._session_id = str(self.earlier.get("agent_session"))
            state = yield resume, {"sessionId": self._session_id, **place}
        yield from self._configure(state)
        self._is_prompted = True
        prompt = [{"type": "text", "text": self.prompt}]
        end = yield "session/prompt", {"sessionId": self._session_id, "prompt": prompt}
        self._note_session()
        self._conclude(end.get("stopReason"), end.get("usage"))
        self.is_over = True

    def _servers(self) -> list[JSON]:
        if (relay := self.relay) is None:
            return []
        env = [{"name": name, "value": value} for name, value in relay.env.items()]
        return [{"name": relay.name, "command": relay.command, "args": relay.args, "env": env}]

    def _configure(self, state: JSON) -> Script:
        session = {"sessionId": self._session_id}
        model = self.options.model
        if model is not None and "models" in state and _setting(state, "model") is None:
            yield "session/set_model", session | {"modelId": model}  # the protocol's earlier way
        elif model is not None:
            choice = self._choice(state, "model", "model=", model)
            state = yield "session/set_config_option", session | choice
        if self.options.effort is not None:  # after the model, as the levels depend on that
            choice = self._choice(state, "thought_level", "effort=", self.options.effort)
            yield "session/set_config_option", session | choice

    def _choice(self, state: JSON, category: str, what: str, value: str) -> JSON:
        setting = _setting(state, category)
        if setting is None:
            raise CompositionError(
                f"{self.label} offers no setting for {what}. Leave it out, and choose in the "
                "agent's command or in its own settings."
            )
        options = mappings(setting.get("options"))
        options += [each for group in options for each in mappings(group.get("options"))]
        offered = [str(option["value"]) for option in options if "value" in option]
        if value == "none" and "off" in offered:
            value = "off"
        if value not in offered:
            raise CompositionError(
                f"{self.label} cannot honour {what}{value!r}. It offers {', '.join(offered):.1000}."
            )
        return {"configId": setting.get("id"), "value": value}

    # What the agent sends

    def read(self, event: JSON) -> Iterator[Report]:
        match event:
            case {"method": "session/update", "params": {"update": dict(update), **params}}:
                if self._is_prompted and params.get("sessionId") == self._session_id:
                    self._note_session()
                    yield from self._update(update)
            case {"method": "session/request_permission", "id": id}:
                yield from self._consider(id, mapping(event.get("params")))
            case _:
                self._read_other(event)

    def _note_session(self) -> None:
        """Not before the agent has taken up the prompt, as many store no session until then."""
        if self._can_resume and self.session is None:
            # An agent's id may be any string, and `id` is only for those that can be an argument.
            self.session = self._resumable_as("acp") | {"agent_session": self._session_id}

    def _refused(self, code: object, reason: str) -> ProviderError:
        if code == _SIGN_IN:
            reason += ". Sign in to it yourself first, or give it its key in env="
        elif self._method in _RESUMING:
            raise self._lost(reason)
        return ProviderError(reason)

    # Permission

    def _consider(self, request_id: object, params: JSON) -> Iterator[Report]:
        call = self._remember(mapping(params.get("toolCall")))
        call_id = str(call.get("toolCallId"))
        kind = str(call.get("kind") or "other")
        shown = {key: call[key] for key in ("locations", "content") if call.get(key)}
        options = {str(o.get("kind")): o.get("optionId") for o in mappings(params.get("options"))}
        asked = ToolCall(kind, shown | arguments_of(call), call_id)
        question = Question(request_id, asked, options)
        if self._is_ours(call):  # it is approved or denied when it reaches us
            self._calls.pop(call_id, None)
            self._unreported.pop(call_id, None)
            self._answer(question, Decision(approved=True))
            return
        if self._is_prompted:
            self._note_session()
            yield from self._call(call_id, call)  # which some agents report in no other way
        if self._is_allowed(kind, call):
            self._answer(question, Decision(approved=True))
            yield from self.report(call_id)
        else:
            yield from self._ask(question)

    def _is_allowed(self, kind: str, call: JSON) -> bool:
        """Whether ``access`` covers ``call``. Not if we cannot tell which file is meant."""
        if self.options.access == "all" or kind == "think":
            return True
        paths = paths_of(call)
        if kind == "search" and not paths:  # it is of the folder, unless its title says otherwise
            paths = [".", *re.findall(r"[^\s'\"`]+", str(call.get("title")))]
        is_covered = kind in self.levels[self.options.access]
        return is_covered and bool(paths) and not self._leaves_folder(paths)

    def _answer(self, question: Question, decision: Decision | None) -> None:
        outcome: JSON = {"outcome": "cancelled"}
        if decision is not None:
            kinds = ["reject_once", "reject_always"]
            if decision.approved:
                # "Always" would allow more than was asked, perhaps in later sessions too.
                kinds = ["allow_once", *(["allow_always"] if self.options.access == "all" else [])]
            offered = [question.options[kind] for kind in kinds if kind in question.options]
            self._verdicts[question.call.id] = decision.approved and bool(offered)
            if offered:
                outcome = {"outcome": "selected", "optionId": offered[0]}
        self._send(id=question.request_id, result={"outcome": outcome})


def _setting(state: JSON, category: str) -> JSON | None:
    settings = mappings(state.get("configOptions"))
    return next((each for each in settings if each.get("category") == category), None)
