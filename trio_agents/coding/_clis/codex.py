"""Codex, as ``codex exec`` or, under ``access="ask"``, as ``codex app-server``.

``codex exec`` cannot ask. But the other levels keep to it, since the app server takes neither
``--ignore-rules`` nor ``--profile``. Both keep their threads in one place, so either resumes the
other's. The server's notifications are ``exec``'s events under other names, and are read as those.

There is no I/O here, but to read the user's rules.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

from trio_agents import CompositionError, Decision, ProviderError, ToolCall, Usage
from trio_agents._values.requests import ReasoningDelta, TextDelta
from trio_agents.coding._clis.arguments import Arguments, Relay, Scratch, as_json, option
from trio_agents.coding._clis.dialect import JSON, Client, Dialect, Question, Report, Script
from trio_agents.coding._clis.fields import at, count, mappings
from trio_agents.models._shared.schemas import openai_strict

_COUNTS = {
    "input_tokens": "input_tokens",
    "output_tokens": "output_tokens",
    "cached_tokens": "cached_input_tokens",
    "cache_write_tokens": "cache_write_input_tokens",
    "reasoning_tokens": "reasoning_output_tokens",
}
# For each kind of item that is a tool call: the keys of its arguments, and the key of its result.
_TOOLS = {
    "command_execution": (["command"], "aggregated_output"),
    "file_change": (["changes"], "status"),
    "mcp_tool_call": (["server", "tool", "arguments"], "result"),
    "collab_tool_call": (["tool", "prompt"], "agents_states"),
    "web_search": (["query"], "action"),
}
# Codex puts a skill's file into the prompt wherever the text has "$name", or a link to the skill.
_MENTION = re.compile(r"\$([A-Za-z0-9_:-]{1,129})")
_LINK = re.compile(r"\[[$@](?=[\w:-]{1,129}\]\s{0,99}\(\s{0,99}(\w{1,20}://|[^)]{0,999}SKILL\.md))")
_A_YEAR = 365 * 24 * 3600  # for a call of our tools, which the run's own deadlines bound
_ROOM_FOR_RULES = 100_000  # Linux takes no argument of more than 128 KiB
_JOINER = "\N{WORD JOINER}"  # which is invisible, and ends a mention


class CodexDialect(Dialect):
    executable = "codex"
    package = "@openai/codex"
    levels: ClassVar = {
        "read": ("--sandbox", "read-only"),
        "edit": ("--sandbox", "workspace-write"),
        "all": ("--sandbox", "danger-full-access"),
        "ask": (),  # see `AppServerDialect`
    }
    takes_tools = True

    _said = ""

    def arguments(self) -> Arguments:
        options, strict = self.options, self._strict_schema
        return [
            *("exec", "--json", "--skip-git-repo-check"),
            *self.levels[options.access],
            *("-c", 'approval_policy="never"'),  # or a reviewer could let a command out
            *self._settings(),
            *(() if options.project_settings else ["--ignore-rules"]),
            *option("--model", options.model),
            *option("-c", options.effort and f'model_reasoning_effort="{options.effort}"'),
            *option("--output-schema", Scratch(as_json(strict) if strict else "")),
            *options.extra_args,
            *option("resume", self.earlier.get("id")),  # which takes few options after it
            "-",
        ]

    def _settings(self) -> Arguments:
        settings = [] if self.options.project_settings else ["project_doc_max_bytes=0"]
        if rules := ",".join(self._skill_rules.values()):
            settings.append(f"skills.config=[{rules}]")
        if relay := self.relay:
            server = {
                "command": relay.command,
                "args": relay.args,
                "env_vars": list(relay.env),
                "required": True,
                "tool_timeout_sec": _A_YEAR,
                "default_tools_approval_mode": "approve",  # that is for our side to do
            }
            settings += [f"mcp_servers.{relay.name}.{k}={as_json(v)}" for k, v in server.items()]
        return [word for setting in settings for word in ("-c", setting)]

    def variables(self) -> dict[str, str]:
        return dict(self.relay.env) if self.relay else {}

    @property
    def _strict_schema(self) -> JSON | None:
        return None if self.schema is None else openai_strict(self.schema)

    def preamble(self) -> str:
        # It has a setting for instructions, but a resumed thread ignores that.
        return self.instructions if self._strict_schema else self._instructions_and_schema()

    @functools.cached_property
    def _skill_rules(self) -> dict[str, str]:
        """Settings that turn off any skill that the text names, so that it can stay as it is."""
        wanted = set(_MENTION.findall(self.instructions))
        rules = {}
        room = _ROOM_FOR_RULES
        for name in dict.fromkeys(_MENTION.findall(self.prompt)):
            rule = f'{{name="{name}",enabled=false}}'
            if name not in wanted and len(rule) < room:
                rules[name] = rule
                room -= len(rule) + 1
        return rules

    def stdin(self) -> str:
        settled = {*self._skill_rules, *_MENTION.findall(self.instructions)}

        def defuse(mention: re.Match[str]) -> str:
            return mention[0] if mention[1] in settled else f"${_JOINER}{mention[1]}"

        return _MENTION.sub(defuse, _LINK.sub(rf"\g<0>{_JOINER}", self.prompt))

    def read(self, event: JSON) -> Iterator[Report]:
        match event:
            case {"type": "thread.started", "thread_id": str(id)}:
                self.session = self._resumable_as(id)
            case {"type": "item.started" | "item.completed" as phase, "item": dict(item)}:
                yield from self._item(item, phase == "item.completed")
            case {"type": "turn.completed"}:
                self.answer, self.failure = self._said, None
                self._count(event.get("usage"))
            case {"type": "error", "message": reason}:  # it may yet recover
                self.failure = ProviderError(str(reason))
            case {"type": "turn.failed", "error": {"message": reason}}:
                self.failure = ProviderError(str(reason))

    def _item(self, item: JSON, is_complete: bool) -> Iterator[Report]:
        match item:
            case {"type": "agent_message", "text": str(text)} if is_complete:
                self._said = text
                yield TextDelta(text)
            case {"type": "reasoning", "text": str(text)} if is_complete:
                yield ReasoningDelta(text)
            case {"type": "mcp_tool_call", "server": Relay.name}:
                pass  # which has events of its own
            case {"type": str(kind), "id": str(id)} if kind in _TOOLS:
                keys, result = _TOOLS[kind]
                yield from self._started(id, kind, {key: item.get(key) for key in keys})
                if is_complete:
                    failed = item.get("status") in ("failed", "declined")
                    yield from self._finished(id, item.get("error") or item.get(result), failed)

    def _count(self, counts: object) -> None:
        """Its counts are those of the whole thread."""
        if not isinstance(counts, dict):
            return
        total = {ours: count(counts, theirs) for ours, theirs in _COUNTS.items()}
        is_same_thread = at(self.session, "id") == self.earlier.get("id")
        before = self.earlier.get("usage") if is_same_thread else None
        share = {name: total[name] - count(before, name) for name in total}
        spent: JSON = total if min(share.values()) < 0 else share
        self.usage = Usage(**spent)
        if self.session is not None:
            self.session = self.session | {"usage": total}


# Codex reads by commands, and "untrusted" would ask about every `cat`. This way a command runs as
# under "read", and Codex asks when that sandbox stops it, or when its model says that it would.
_POLICY = {"granular": {"sandbox_approval": True, "rules": True, "mcp_elicitations": False}}
# A reviewer of Codex's own could otherwise answer in our place.
_ASKING = {"sandbox": "read-only", "approvalPolicy": _POLICY, "approvalsReviewer": "user"}
_QUESTIONS = {
    "item/commandExecution/requestApproval": "command_execution",
    "item/fileChange/requestApproval": "file_change",
}
_SHOWN = "command cwd reason grantRoot additionalPermissions networkApprovalContext"
_COMMENT = re.compile(r"^[ \t]*#.*", re.MULTILINE)
_STRICT = re.compile(r"""\bdecision\s*=\s*["'](prompt|forbidden)["']""")


class AppServerDialect(Client, CodexDialect):
    _thread: object = None

    def arguments(self) -> Arguments:
        return ["app-server", *self._settings(), *self.options.extra_args]

    def _turn(self) -> Script:
        client = {"name": "trio_agents", "version": "1"}
        yield "initialize", {"clientInfo": client, "capabilities": {"experimentalApi": True}}
        self._send(method="initialized")
        if not self.options.project_settings:
            settings = yield "config/read", {"cwd": self.folder, "includeLayers": True}
            for layer in mappings(settings.get("layers")):
                _refuse_rules_that_allow(layer)
        thread = {"cwd": self.folder, "model": self.options.model, **_ASKING}
        if self.earlier:
            resumed = {"threadId": self.earlier["id"], "excludeTurns": True}
            opened = yield "thread/resume", thread | resumed
        else:
            opened = yield "thread/start", thread
        self._thread = at(opened, "thread", "id")
        turn: JSON = {"threadId": self._thread, "input": [{"type": "text", "text": self.stdin()}]}
        chosen = {"effort": self.options.effort, "outputSchema": self._strict_schema}
        yield "turn/start", turn | chosen

    def read(self, event: JSON) -> Iterator[Report]:
        match event:
            case {"method": str(method), "id": id, "params": dict(params)} if method in _QUESTIONS:
                call_id = str(params.get("itemId"))
                _, known = self._calls.get(call_id, ("", {}))  # a change is shown only there
                shown = known | {key: params[key] for key in _SHOWN.split() if params.get(key)}
                yield from self._ask(Question(id, ToolCall(_QUESTIONS[method], shown, call_id)))
            case {"id": _}:
                self._read_other(event)
            case {"method": method, "params": {"threadId": self._thread} as params}:
                yield from self._notified(method, params)

    def _notified(self, method: object, params: JSON) -> Iterator[Report]:
        match method, params:
            case "item/started" | "item/completed", {"item": dict(item)}:
                # Only with its first item is a thread stored.
                self.session = self.session or self._resumable_as(str(self._thread))
                item = _as_in_exec(item)
                item["type"] = _snake_case(str(item.get("type"))).replace("collab_agent", "collab")
                if isinstance(item.get("summary"), list):
                    item["text"] = "\n".join(map(str, item["summary"]))
                yield from self._item(item, method == "item/completed")
            case "thread/tokenUsage/updated", {"tokenUsage": {"total": dict(counts)}}:
                if self.session is not None:  # or else it is telling us of the earlier turns
                    self._count(_as_in_exec(counts))
            case "turn/completed", {"turn": {"status": "completed"}}:
                self.answer = self._said
                self.is_over = True
            case "turn/completed", {"turn": turn}:
                reason = at(turn, "error", "message") or at(turn, "status")
                self.failure = ProviderError(str(reason))
                self.is_over = True

    def _answer(self, question: Question, decision: Decision | None) -> None:
        verdict = "cancel" if decision is None else "accept" if decision.approved else "decline"
        self._send(id=question.request_id, result={"decision": verdict})


def _refuse_rules_that_allow(layer: object) -> None:
    """Codex runs such a command outside its sandbox, and asks nobody. No setting stops that."""
    match layer:
        case {"disabledReason": str()}:  # a project that it does not trust
            return
        case {"name": {"type": "user", "file": str(file)}}:
            folder = Path(file).parent
        case {"name": {"dotCodexFolder": str(name)}}:
            folder = Path(name)
        case _:
            return
    for path in filter(Path.is_file, folder.glob("rules/*.rules")):
        text = _COMMENT.sub("", path.read_text("utf-8", "replace"))
        if not all(map(_STRICT.search, text.split("prefix_rule")[1:])):  # the default is to allow
            raise CompositionError(
                f"{path} lets codex run some commands without asking, so it cannot enforce "
                "access='ask'. Move that file away, or pass project_settings=True to let such "
                "rules count, with the folder's other settings."
            )


def _as_in_exec(data: JSON) -> JSON:
    return {_snake_case(key): value for key, value in data.items()}


def _snake_case(name: str) -> str:
    return re.sub("([A-Z])", r"_\1", name).lower()
