"""An Agent Client Protocol agent behind ``acpx``. No I/O."""

from __future__ import annotations

import functools
import re
import uuid
from collections.abc import Iterator
from pathlib import PurePath
from typing import ClassVar

from trio_agents._values.errors import CompositionError, ProviderError
from trio_agents.coding._clis.acp import LOOKS, UpdateReader, paths_of, way_to_resume
from trio_agents.coding._clis.arguments import Arguments, CliOptions, option
from trio_agents.coding._clis.dialect import JSON, Report
from trio_agents.coding._clis.needs import program_of

_NEVER_ASK = ("pi", "pi-acp")


class AcpxDialect(UpdateReader):
    """``acpx`` does the talking, and prints both sides of it. We only read along."""

    executable = "acpx"
    package = "acpx"
    # It has no "edit": an agent's writes through acpx are allowed only along with its commands.
    levels: ClassVar = {
        "read": ("--approve-reads", "--non-interactive-permissions", "deny"),
        "all": ("--approve-all",),
    }
    efforts = ()
    clean_exits = (0, 5)  # 5: it denied every request for permission, as it was told to

    _prompt_id: object = object()

    @functools.cached_property
    def _name(self) -> str:
        """Of the session, at acpx. The agent has an id of its own for it."""
        return str(self.earlier.get("id") or f"trio-agents-{uuid.uuid4().hex}")

    @classmethod
    def provider(cls, options: CliOptions) -> str:
        return f"acpx@{PurePath(options.agent.split()[0]).name}" if options.agent else "acpx"

    def programs(self) -> list[str]:
        agent = self.options.agent or "codex"  # which is acpx's own default
        return [self.executable, program_of(agent.split())]

    @classmethod
    def check(cls, options: CliOptions) -> None:
        super().check(options)
        words = [PurePath(word).name.partition("@")[0] for word in (options.agent or "").split()]
        if options.access == "read" and set(words) & set(_NEVER_ASK):
            raise CompositionError(
                "acpx cannot enforce access='read' on Pi, which never asks for permission. "
                "Use Pi(...), or choose 'all'."
            )

    def preparation(self) -> Arguments | None:
        if self.earlier:
            return None
        return [*self._common(), "sessions", "ensure", "--name", self._name]

    def arguments(self) -> Arguments:
        return [*self._common(), "prompt", "--session", self._name, "--file", "-"]

    def _common(self) -> Arguments:
        options = self.options
        is_name = re.fullmatch(r"[a-z][a-z0-9-]*", agent := options.agent or "")
        return [
            *("--format", "json", "--json-strict"),
            *self.levels[options.access],
            *option("--model", options.model),
            *options.extra_args,
            *([agent] if is_name else option("--agent", agent)),
        ]

    def read(self, event: JSON) -> Iterator[Report]:
        match event:
            case {"method": "session/update", "params": {"update": dict(update)}}:
                yield from self._update(update) if self._is_prompted else ()
            case {"method": "session/request_permission", "params": {"toolCall": dict(call)}}:
                # acpx grants a read of any file, and cannot be told to keep to the folder.
                call = self._remember(call)
                is_granted = self.options.access == "read" and call.get("kind") in LOOKS
                if is_granted and self._leaves_folder(paths_of(call)):
                    raise self._stopped("let its agent read outside cwd")
            case {"result": {"agentCapabilities": dict(able)}}:
                self._can_resume = way_to_resume(able) is not None
            case {"method": "session/new"}:
                self._check_session(None)
            case {"method": "session/prompt", "params": {"sessionId": session}}:
                self._check_session(session)
                self._prompt_id, self._is_prompted = event.get("id"), True
                if self._can_resume:
                    self.session = self._resumable_as(self._name) | {"agent_session": session}
            case {"result": {"stopReason": stop, **result}}:
                self._conclude(stop, result.get("usage"))
            case {"error": {"message": reason, **error}} if self.answer is None:
                # Each side numbers its own requests, so this may be acpx denying one of the agent.
                if not self._is_prompted or event.get("id") in (None, self._prompt_id):
                    self.failure = ProviderError(f"{reason} {error.get('data') or ''}".strip())

    def _check_session(self, session: object) -> None:
        """When its agent has lost a session, acpx goes on in an empty one without a word."""
        if self.earlier and session != self.earlier.get("agent_session"):
            raise self._lost("its agent no longer has it")

    def _check(self, id: str, call: JSON) -> None:
        # acpx denies a command in more ways than one, so one that failed may never have run.
        if call.get("status") != "failed":
            super()._check(id, call)
