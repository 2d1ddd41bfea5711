"""Pi, in its JSON mode. No I/O."""

from __future__ import annotations

from collections.abc import Iterator
from typing import ClassVar

import attrs

from trio_agents._values.errors import IncompleteResponse, ProviderError
from trio_agents._values.requests import ReasoningDelta, TextDelta
from trio_agents._values.usage import NO_USAGE
from trio_agents.coding._clis.arguments import Arguments, Scratch, option
from trio_agents.coding._clis.dialect import JSON, Dialect, Report
from trio_agents.coding._clis.fields import at, dollars, text_of, tokens

_READS = "read,grep,find,ls"
_NO_PROJECT = ("--no-approve", "--no-context-files")
_COUNTS = ("input", "output", "cacheRead", "cacheWrite", "reasoning")
# Pi's file tools take any path. This extension of ours holds them to the working folder. It hands
# on the path that it checked, so that Pi cannot read it in another way.
_STAY_INSIDE = r"""
import { lstatSync, realpathSync } from "node:fs";
import { homedir } from "node:os";
import { basename, dirname, join, resolve, sep } from "node:path";
const isThere = (path) => lstatSync(path, { throwIfNoEntry: false });
const real = (path) =>
  isThere(path) ? realpathSync(path) : join(real(dirname(path)), basename(path));
const state = process.env.PI_CODING_AGENT_DIR ?? join(homedir(), ".pi/agent");
const skills = [join(state, "skills"), join(homedir(), ".agents/skills")];
export default (pi) => pi.on("tool_call", ({ toolName, input }, { cwd }) => {
  const given = (input.path ?? ".").replace(/^@/, "").replace(/^~(?=\/|$)/, homedir());
  const path = resolve(cwd, given.replace(/[^\S\t\r\n]/g, " "));
  const isUnder = (folder) => (real(path) + sep).startsWith(join(real(folder), sep));
  if (![cwd, ...(toolName === "read" ? skills : [])].some(isUnder))
    return { block: true, reason: `${given} is outside the working folder.` };
  input.path = path;
});
"""


class PiDialect(Dialect):
    executable = "pi"
    package = "@earendil-works/pi-coding-agent"
    levels: ClassVar = {
        "read": ("--no-mcp", "--tools", _READS),  # --tools alone keeps those of MCP servers
        "edit": ("--no-mcp", "--tools", f"{_READS},edit,write"),
        "all": (),
    }

    _id = ""
    _settled = NO_USAGE  # by the messages that have ended

    def arguments(self) -> Arguments:
        options = self.options
        guard = None if options.access == "all" else Scratch(_STAY_INSIDE, "cwd.js")
        return [
            *("--mode", "json"),
            *self.levels[options.access],
            *option("--extension", guard),
            *(["--approve"] if options.project_settings else _NO_PROJECT),
            *option("--model", options.model),
            *option("--thinking", "off" if options.effort == "none" else options.effort),
            # It takes text too, but would read the file that the text happened to name.
            *option("--append-system-prompt", Scratch(self._instructions_and_schema())),
            *option("--session", self.earlier.get("id")),
            *options.extra_args,
        ]

    def read(self, event: JSON) -> Iterator[Report]:
        match event:  # it names its session at once, but stores it only with the first message
            case {"type": "session", "id": str(id)}:
                self._id = id
            case {"type": "message_update"} | {"message": {"role": "assistant"}} if self._id:
                self.session = {"id": self._id}
        match event:
            case {"type": "turn_start"} | {"type": "agent_settled", "aborted": True}:
                self.answer = None
            case {"type": "message_update", "assistantMessageEvent": update}:
                self._count(event.get("usage"), settle=False)
                match update:
                    case {"type": "text_delta", "delta": str(text)}:
                        yield TextDelta(text)
                    case {"type": "thinking_delta", "delta": str(text)}:
                        yield ReasoningDelta(text)
            case {"type": "message_end", "message": {"role": "assistant"} as message}:
                self._count(message.get("usage"), settle=True)
                self._conclude(event["message"])
            case {"type": "compaction_end", "result": {"usage": counts}}:
                self._count(counts, settle=True)
            case {"type": "tool_execution_start", "toolCallId": str(id), "toolName": str(name)}:
                yield from self._started(id, name, event.get("args"))
            case {"type": "tool_execution_end", "toolCallId": str(id), "result": dict(result)}:
                text = text_of(result.get("content"))
                yield from self._finished(id, text, bool(event.get("isError")))

    def _conclude(self, message: JSON) -> None:
        """The last message decides, whatever the exit status."""
        self.answer = self.failure = None
        if isinstance(message.get("model"), str):
            self.model = message["model"]
        match message.get("stopReason"):
            case "stop":
                self.answer = text_of(message.get("content"))
            case "length":
                self.failure = IncompleteResponse("its model ran into the token limit")
            case "error" | "aborted" as stop:
                self.failure = ProviderError(str(message.get("errorMessage") or stop))

    def _count(self, counts: object, *, settle: bool) -> None:
        """A message's counts are repeated with each of its events."""
        if isinstance(counts, dict):
            # It reports 0 for a model whose prices it does not know.
            cost = dollars(at(counts, "cost", "total")) or None
            self.usage = self._settled + attrs.evolve(tokens(counts, *_COUNTS), cost=cost)
            if settle:
                self._settled = self.usage
