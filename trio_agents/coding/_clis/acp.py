"""The client's side of the Agent Client Protocol, version 1, for one turn.

Our requests come in this order:

1. ``initialize``;
2. ``session/new``, or else ``session/resume`` or ``session/load``;
3. ``session/set_config_option``, for the model and for the effort if they were chosen;
4. ``session/prompt``, whose result ends the turn.

Meanwhile the agent sends updates, and requests of its own. A request for permission that ``access``
does not settle is left in `question`. No I/O.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import ClassVar

from trio_agents import Decision, ToolCall
from trio_agents._values.errors import (
    CommandError,
    CompositionError,
    ContinuationError,
    ProviderError,
)
from trio_agents.coding._clis.arguments import Arguments
from trio_agents.coding._clis.dialect import JSON, Client, Question, Report, Script
from trio_agents.coding._clis.fields import mapping, mappings
from trio_agents.coding._clis.updates import (
    CHANGES,
    LOOKS,
    UpdateReader,
    arguments_of,
    paths_of,
    way_to_resume,
)

VERSION = 1
_SIGN_IN = -32000
_RESUMING = ("session/resume", "session/load")


class AcpDialect(Client, UpdateReader):
    executable = "an ACP agent"
    levels: ClassVar = {
        "read": LOOKS,
        "edit": (*LOOKS, *CHANGES),
        "all": (),
        "ask": LOOKS,
    }
    """Here, the kinds of tool that are allowed inside the folder. With "all", any is, anywhere."""
    stamp = "acp"
    takes_tools = True

    _session_id = ""

    @property
    def label(self) -> str:
        return str(self.options.agent)

    def arguments(self) -> Arguments:
        return list(self.options.extra_args)

    def advice_if_missing(self) -> str:
        return ""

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

    def _lost(self, reason: str) -> ContinuationError:
        return ContinuationError(
            f"{self.label} could not load this session ({reason:.500}). Pass "
            "continuation.portable() to start a new one from the messages."
        )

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
