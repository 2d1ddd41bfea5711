"""The one runner: a coding CLI as a `Model`, whose every request is a launch.

A `Cli` turns a request's continuation into a session to resume and a prompt. A `Turn` launches the
program, gives each line of its output to a `Dialect`, and passes on what that makes of them. A
`Talk` also writes to it as it goes.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import ClassVar

import attrs
import trio

from trio_agents import CompositionError, ContinuationError, Reply, Request, Settings
from trio_agents._agent.live_calls import LiveCalls, decide, witnessed
from trio_agents._convert import jsontext
from trio_agents._nursery import open_nursery
from trio_agents._values.checks import refuse_under_override
from trio_agents._values.errors import AgentError, CommandError
from trio_agents._values.messages import AssistantMessage
from trio_agents._values.requests import Emit, SessionDelta, TextDelta, origin
from trio_agents.coding._clis.arguments import Arguments, CliOptions, Scratch
from trio_agents.coding._clis.dialect import JSON, Dialect, Report
from trio_agents.coding._clis.failures import QUOTED, failure_of
from trio_agents.coding._clis.needs import Needs, needs_of
from trio_agents.coding._clis.prompt import is_session_id, session_of, write_prompt
from trio_agents.coding._clis.state_folders import widen
from trio_agents.coding._clis.tool_server import ToolServer
from trio_agents.coding._settings import unattended, without_secrets
from trio_agents.processes import Command, Sandbox, open_command
from trio_agents.processes._launch import Disposable


@attrs.frozen
class Cli:
    dialect: type[Dialect]
    options: CliOptions
    executable: str
    cwd: str
    env: Mapping[str, str] | None = attrs.field(hash=False, repr=False)
    grace: float
    max_line: int
    sandbox: Sandbox | None

    takes_tools: ClassVar[bool] = False
    """In the sense of a team: no call of a tool ends a launch, so none can hand off."""
    reports_model: ClassVar[bool] = True

    @property
    def provider(self) -> str:
        return self.dialect.provider(self.options)

    @property
    def name(self) -> str:
        return self.options.model or "default"

    def describe(self) -> JSON:
        options = self.options
        return {
            "access": options.access,
            "effort": options.effort,
            "project_settings": options.project_settings,
            "cwd": self.cwd,
            "sandbox": self.sandbox and self.sandbox.describe(),
            # Their values may be secrets.
            "env": None if self.env is None else sorted(self.env),
            "extra_args": len(options.extra_args),
        }

    async def respond(self, request: Request, emit: Emit) -> Reply:
        refuse_under_override(f"The coding CLI {self.dialect.executable!r}")
        turn = None
        try:
            turn = self._plan(request, emit)
            answer = await (self._with_tools(turn, request) if request.tools else turn.take())
        except AgentError as error:
            if turn is None or not turn.launched:
                error.was_sent = False  # so that it counts as no request
            raise
        author = origin(self)
        if turn.dialect.model:
            author = f"{self.provider}:{turn.dialect.model:.200}"
        return Reply(AssistantMessage(answer, author), usage=turn.dialect.usage)

    async def _with_tools(self, turn: Turn, request: Request) -> str:
        with LiveCalls([spec.name for spec in request.tools]) as calls:
            server = ToolServer(request.tools, self.max_line, calls)
            async with server.serving() as turn.dialect.relay:
                answer = await turn.take()
        if not server.was_asked:
            raise CommandError(
                f"{turn.dialect.label} answered without ever asking for your tools. Check that it "
                "takes MCP servers, and that its settings and its sandbox let it start one. "
                "Gemini CLI starts none in a folder that you have not told it to trust."
            )
        return answer

    def _plan(self, request: Request, emit: Emit) -> Turn:
        if (request.tools and not self.dialect.takes_tools) or request.settings != Settings():
            raise CompositionError(
                f"{self.dialect.executable} has its own tools and settings, and cannot take those "
                "of a request. Use extra_args=, or keep that middleware to other agents."
            )
        session, folder = session_of(request.continuation), os.path.realpath(self.cwd)
        if session and session["cwd"] != folder and not self.dialect.resumes_elsewhere:
            raise ContinuationError(
                f"This session was started in {session['cwd']!r}, and {self.dialect.executable} "
                f"cannot resume it in {folder!r}. Use that folder, or pass "
                "continuation.portable() to start a new session from the messages."
            )
        dialect = self.dialect(
            self.options, request.instructions, request.output, session or {}, folder
        )
        dialect.prompt = write_prompt(dialect.preamble(), request.continuation.messages, session)
        return (Talk if dialect.talks else Turn)(self, dialect, emit)


@attrs.define
class Turn:
    """One request: a launch of a CLI that is given its whole input at once."""

    cli: Cli
    dialect: Dialect
    emit: Emit
    launched: bool = False
    _saved: JSON | None = None
    _stray: bytes = b""
    """The last line that was not an event."""
    _text_length: int = 0

    async def take(self) -> str:
        """Run the CLI to its end, and return its answer."""
        dialect = self.dialect
        if arguments := dialect.preparation():
            command = await self._run(arguments, "")
            if command.returncode:
                raise self._failure(command)
        command = await self._launch()
        # One that has said that it is over need not have exited by itself.
        has_ended_well = dialect.is_over or command.returncode in dialect.clean_exits
        if dialect.answer is None or dialect.failure or not has_ended_well:
            raise self._failure(command)
        await self._save(interrupted=False)
        return dialect.answer

    async def _launch(self) -> Command:
        return await self._run(self.dialect.arguments(), self.dialect.stdin())

    async def _run(self, arguments: Arguments, stdin: str) -> Command:
        async with self._open(arguments, stdin.encode(errors="replace")) as command:
            async for line in command.lines:
                await self._read(line)
            await command.wait()
        return command

    @asynccontextmanager
    async def _open(self, arguments: Arguments, stdin: bytes | None) -> AsyncIterator[Command]:
        cli = self.cli
        env, needs = cli.env, Needs()
        for program in self.dialect.programs():
            given = os.environ if env is None else env
            needs |= needs_of(program, cli.options.model, cli.options.extra_args, given)
        if env is None:
            env = without_secrets(cli.sandbox) | needs.environment()
        env = self.dialect.variables() | unattended(env, cli.cwd)
        try:
            async with AsyncExitStack() as files:
                sandbox = cli.sandbox and await widen(cli.sandbox, needs, env, files)
                async with open_command(
                    [cli.executable, *(_on_disk(each, files) for each in arguments)],
                    cwd=cli.cwd,
                    env=env,
                    stdin=stdin,
                    grace=cli.grace,
                    max_line=cli.max_line,
                    sandbox=sandbox,
                ) as command:
                    self.launched = True
                    yield command
        except CommandError as error:
            is_missing = not self.launched and isinstance(error.__cause__, FileNotFoundError)
            if not (is_missing and (package := self.dialect.package)):
                raise
            advice = f"`npm install -g {package}` installs it, and executable= takes its path."
            raise CommandError(f"{error} {advice}") from error.__cause__

    def _parse(self, line: bytes) -> JSON:
        if not line.lstrip().startswith(b"{"):  # a wrapper's banner, say
            self._stray = line[:QUOTED].strip() or self._stray
            return {}
        try:
            event: JSON = jsontext.loads(line.decode(errors="replace"))
        except ValueError as error:  # to skip it could be to lose part of the answer
            raise CommandError(
                f"{self.dialect.label} printed a line that is not JSON ({error}): {line[:200]!r}. "
                "Check its version, and extra_args=."
            ) from None
        return event

    async def _read(self, line: bytes) -> None:
        dialect = self.dialect
        event = self._parse(line)
        usage = dialect.usage
        reports: list[Report] = []
        try:
            reports += dialect.read(event)
        finally:  # it may raise for a call that has run, of which the reader must still hear
            # The reader may leave at any event, so what must outlast the run goes first.
            if dialect.usage is not None and dialect.usage is not usage:
                await self.emit(dialect.usage)
            if dialect.session != self._saved:
                await self._save(interrupted=True)
            await self._pass_on(reports)

    async def _pass_on(self, reports: Iterable[Report]) -> None:
        for report in reports:
            if isinstance(report, TextDelta):
                self._text_length += len(report.text)
            if self._text_length > self.cli.max_line:
                raise CommandError(
                    f"{self.dialect.label} wrote more than {self.cli.max_line:,} characters of "
                    "text. If that is to be expected, raise max_line."
                )
            await self.emit(report)

    async def _save(self, *, interrupted: bool) -> None:
        # Without an id that can be resumed, the next turn starts a new session from the messages.
        if (session := self.dialect.session) is not None and is_session_id(session["id"]):
            self._saved = session
            await self.emit(
                SessionDelta(session | {"cwd": self.dialect.folder, "interrupted": interrupted})
            )

    def _failure(self, command: Command) -> AgentError:
        return failure_of(self.dialect, command, self._stray, has_env=self.cli.env is not None)


PARTING_SECONDS = 2
"""How long a CLI has to end its turn and store its session, before it gets ``SIGTERM``."""

_MAX_UNSENT = 100


class Talk(Turn):
    """A launch of a CLI that is written to for as long as it runs."""

    async def _launch(self) -> Command:
        dialect = self.dialect
        async with self._open(dialect.arguments(), stdin=None) as command:
            # A task of its own writes, or a long prompt could meet a CLI that is writing too.
            self._outgoing, queue = trio.open_memory_channel[str | None](_MAX_UNSENT)
            writing = trio.CancelScope(shield=True)
            async with open_nursery() as nursery:
                nursery.start_soon(_write, queue, command, writing)
                try:
                    await self._talk(command)
                    if dialect.answer is not None and not dialect.is_over:
                        await command.wait()  # only its exit status can confirm that answer
                finally:
                    with trio.move_on_after(min(PARTING_SECONDS, self.cli.grace), shield=True):
                        await self._part(command)
                    writing.cancel()
        return command

    async def _talk(self, command: Command) -> None:
        dialect = self.dialect
        dialect.begin()
        await self._flush()
        try:
            async for line in command.lines:
                await self._read(line)
                if dialect.question is not None:
                    work = decide(call := dialect.question.call)
                    # Any other launch's recording has no place for questions.
                    is_kept = dialect.options.access == "ask" or dialect.relay
                    decision = await (witnessed("asked", call, work) if is_kept else work)
                    await self._pass_on(dialect.report(call.id, decision))
                    dialect.decide(decision)
                await self._flush()
                if dialect.is_over:
                    break
        except CommandError:  # perhaps for the very call that it did not ask about
            await self._pass_on(dialect.unreported())
            raise
        await self._pass_on(dialect.unreported())

    async def _flush(self) -> None:
        outbox = self.dialect.outbox
        while outbox:
            await self._outgoing.send(outbox[0])
            del outbox[0]

    async def _part(self, command: Command) -> None:
        """Cancel what is under way, close the CLI's input, and let it exit."""
        dialect = self.dialect
        with suppress(AgentError):  # whatever ended the turn matters more than its last words
            will_answer = dialect.cancel()
            await self._flush()
            if will_answer:
                async for line in command.lines:
                    list(dialect.read(self._parse(line)))
                    dialect.decide(None)
                    await self._flush()
                    if dialect.is_over:
                        break
            await self._outgoing.send(None)
            async for _ in command.lines:
                pass
            await command.wait()


async def _write(
    queue: trio.MemoryReceiveChannel[str | None], command: Command, scope: trio.CancelScope
) -> None:
    with scope:
        async for message in queue:
            # If it has exited, the reader will find that.
            with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
                if message is None:
                    await command.stdin.aclose()
                else:
                    await command.stdin.send_all(message.encode())


def _on_disk(argument: str | Scratch, files: AsyncExitStack) -> str:
    if isinstance(argument, str):
        return argument
    folder = files.enter_context(tempfile.TemporaryDirectory(prefix="trio-agents-"))
    path = Path(folder, argument.name)
    path.write_bytes(argument.text.encode(errors="replace"))
    return Disposable(path)
