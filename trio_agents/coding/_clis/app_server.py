"""Codex under ``access="ask"``, which takes ``codex app-server``.

``codex exec`` cannot ask. But the other levels keep to it, since the app server takes neither
``--ignore-rules`` nor ``--profile``. Both keep their threads in one place, so either resumes the
other's. The server's notifications are ``exec``'s events under other names, and are read as those.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from trio_agents import CompositionError, Decision, ProviderError, ToolCall
from trio_agents.coding._clis.arguments import Arguments
from trio_agents.coding._clis.codex import CodexDialect
from trio_agents.coding._clis.dialect import JSON, Client, Question, Report, Script
from trio_agents.coding._clis.fields import at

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
            for layer in settings.get("layers") or ():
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
            case {"method": method, "params": {"threadId": self._thread} as params} if (
                "id" not in event
            ):
                yield from self._notified(method, params)
            case _:
                self._read_other(event)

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
