"""What the runner needs to know of a CLI: how to start it, and how to read it. No I/O."""

from __future__ import annotations

import abc
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any, ClassVar, TypeAlias, get_args

import attrs

from trio_agents import CompositionError, Decision, ProviderError, ToolCall, Usage
from trio_agents._format.events import ToolFinished, ToolStarted
from trio_agents._values.requests import Delta, Effort, EventDelta
from trio_agents.coding._clis.arguments import Arguments, CliOptions, Relay, as_line
from trio_agents.coding._clis.fields import at, dollars, mapping
from trio_agents.models._shared.schemas import in_words

JSON: TypeAlias = dict[str, Any]
Report: TypeAlias = Delta | EventDelta

Script: TypeAlias = Generator[tuple[str, JSON], JSON, None]

MAX_OPEN_CALLS = 1000
NO_SUCH_METHOD = {"code": -32601, "message": "Method not found"}


@attrs.frozen
class Question:
    """A request for permission."""

    request_id: object
    call: ToolCall
    options: Mapping[str, object] = attrs.Factory(dict)
    """If it offers answers, the id of each, by its kind."""


@attrs.define(eq=False, repr=False, slots=False)
class Dialect(abc.ABC):
    """One turn of one CLI. `read` takes its events, and leaves the outcome in the attributes.

    Most are given their whole input at once. One that `talks` leaves what is to be sent in
    `outbox`, and a request for permission in `question`, until `decide` is called.
    """

    executable: ClassVar[str]
    package: ClassVar[str] = ""
    """What to install from npm, if we know."""
    levels: ClassVar[Mapping[str, Sequence[str]]]
    """The arguments for each level of access that it can enforce."""
    efforts: ClassVar[Sequence[str]] = get_args(Effort)
    stamp: ClassVar[str] = ""
    """What its continuations call it, if that is not its `executable`."""
    resumes_elsewhere: ClassVar[bool] = False
    """Whether a session can go on in another folder."""
    clean_exits: ClassVar[Sequence[int]] = (0,)
    takes_tools: ClassVar[bool] = False

    options: CliOptions
    instructions: str = ""
    schema: Mapping[str, Any] | None = None
    earlier: JSON = attrs.Factory(dict)
    """The `session` of the turn before, or nothing."""
    folder: str = ""
    """Where it works, with no links in it."""
    prompt: str = ""
    """All that it is to be told, the `preamble` included. The runner sets this."""
    relay: Relay | None = None
    """And this, if there are tools of ours."""

    outbox: list[str | None] = attrs.Factory(list)
    """Lines, with their ends. ``None`` closes its input."""
    question: Question | None = None
    is_over: bool = False
    """Whether it has no more to say, though it may not have exited."""

    model: str | None = None
    """The model that answered, if it says."""
    session: JSON | None = None
    """What resumes this turn's session, once it can be resumed: its ``id``, and any more."""
    usage: Usage | None = None
    """This turn's tokens so far."""
    answer: str | None = None
    """Set only on the CLI's proof of success."""
    failure: ProviderError | None = None
    _calls: dict[str, tuple[str, JSON]] = attrs.Factory(dict)
    _unreported: dict[str, None] = attrs.Factory(dict)

    @property
    def talks(self) -> bool:
        return self.options.access == "ask"

    @property
    def label(self) -> str:
        """What an error calls it."""
        return self.executable

    def programs(self) -> list[str]:
        """The CLIs that a launch runs."""
        return [self.label]

    def variables(self) -> dict[str, str]:
        """What its environment must have, so that ``access`` holds."""
        return {}

    @classmethod
    def provider(cls, options: CliOptions) -> str:
        """The stamp on its continuations."""
        name = cls.stamp or cls.executable
        return name if options.agent is None else f"{name}@{options.agent}"

    @classmethod
    def check(cls, options: CliOptions) -> None:
        """Raise `CompositionError` for an option that the CLI cannot honour."""
        if not isinstance(options.access, str) or options.access not in cls.levels:
            raise CompositionError(
                f"{cls.executable} cannot enforce access={options.access!r}. "
                f"Choose {' or '.join(map(repr, cls.levels))}."
            )
        if options.effort not in (None, *cls.efforts):
            choices = f"Choose from {', '.join(cls.efforts)}" if cls.efforts else "Leave it out"
            raise CompositionError(
                f"{cls.executable} has no setting for effort={options.effort!r:.80}. {choices}."
            )

    def preparation(self) -> Arguments | None:
        """The arguments of a command that must succeed first."""
        return None

    @abc.abstractmethod
    def arguments(self) -> Arguments:
        """The arguments of the command that reads the prompt on stdin and prints JSON lines."""

    def preamble(self) -> str:
        """What of the instructions and the schema no argument carries, to go before the prompt."""
        return ""

    def stdin(self) -> str:
        """The `prompt`, in a form in which the CLI acts on none of it before its model has."""
        return self.prompt

    @abc.abstractmethod
    def read(self, event: JSON) -> Iterator[Report]:
        """Take one line of output. One of an unknown type or shape means nothing."""

    def begin(self) -> None:
        """Put the first message of a talk in the `outbox`."""
        self.outbox.append(self.stdin())

    def cancel(self) -> bool:
        """Ask it to stop. Say whether it will answer that."""
        self.decide(None)
        return False

    def decide(self, decision: Decision | None) -> None:
        """Answer `question`, if there is one. ``None`` is neither yes nor no."""
        if self.question is not None:
            self._answer(self.question, decision)
            self.question = None

    def report(self, id: str, decision: Decision | None = None) -> Iterator[Report]:
        """The start of a call, unless that has been reported."""
        if id in self._unreported:
            del self._unreported[id]
            named = {} if decision is None else {"decision": decision}
            yield EventDelta(ToolStarted, (id, *self._calls[id]), named)

    def unreported(self) -> list[Report]:
        """The calls that were neither asked about nor finished."""
        return [report for id in [*self._unreported] for report in self.report(id)]

    def _ask(self, question: Question) -> Iterator[Report]:
        self.question, call = question, question.call
        yield from self._started(call.id, call.name, call.arguments)
        if call.id in self._unreported:  # what was decided on is what is reported
            self._calls[call.id] = call.name, call.arguments

    def _answer(self, question: Question, decision: Decision | None) -> None:
        raise NotImplementedError

    def _instructions_and_schema(self) -> str:
        if self.schema is None:
            return self.instructions
        return in_words(self.instructions, self.schema)

    def _resumable_as(self, id: str) -> JSON:
        """A `session` with this id. If it is the earlier one, it keeps what was noted of that."""
        return (self.earlier if id == self.earlier.get("id") else {}) | {"id": id}

    def _cost_since(self, noted: JSON | None, total: object) -> Decimal | None:
        """What the cost of the whole session has grown by since ``noted``. `session` notes it."""
        cost, paid = dollars(total), dollars(at(noted, "cost")) or 0
        if cost is None:
            return None
        self.session = self.session and self.session | {"cost": total}
        return cost - paid if cost >= paid else cost  # the CLI may have started to count again

    def _started(self, id: str, name: str, arguments: object) -> Iterator[Report]:
        if id not in self._calls:
            if len(self._calls) >= MAX_OPEN_CALLS:
                yield from self.report(oldest := next(iter(self._calls)))
                del self._calls[oldest]
            self._calls[id] = name, mapping(arguments)
            self._unreported[id] = None
            if not self._holds_back(name):
                yield from self.report(id)

    def _holds_back(self, name: str) -> bool:
        """Whether a call is reported with its decision, as one of ours is, or else as it ends."""
        return self.options.access == "ask"

    def _finished(self, id: str, result: object, is_error: bool) -> Iterator[Report]:
        yield from self.report(id)
        if call := self._calls.pop(id, None):
            yield EventDelta(ToolFinished, (id, *call, result, is_error))


class Client(Dialect):
    """Our side of JSON-RPC, one message to a line, with one request of ours open at a time.

    `_turn` makes those requests, and is sent the result of each. The CLI numbers its own by itself,
    so an id says nothing until the presence of ``method`` has told a request from a result.
    """

    _script: Script
    _number = 0  # of our latest request
    _method: str | None = None  # of that request, while it is open

    @property
    def talks(self) -> bool:
        return True

    @abc.abstractmethod
    def _turn(self) -> Script: ...

    def begin(self) -> None:
        self._script = self._turn()
        self._request(*next(self._script))

    def _request(self, method: str, params: JSON) -> None:
        self._number += 1
        self._method = method
        self._send(id=self._number, method=method, params=params)

    def _send(self, **message: object) -> None:
        self.outbox.append(as_line(jsonrpc="2.0", **message))

    def _read_other(self, event: JSON) -> None:
        """Take an answer to our request, or a message that the subclass does not know."""
        match event:
            case {"method": _, "id": id}:
                self._send(id=id, error=NO_SUCH_METHOD)
            case {"method": _}:
                pass
            case {"id": id, "error": dict(error)} if id in (self._number, None):
                reason = f"{error.get('message')} {error.get('data') or ''}".strip()
                self.failure = self._refused(error.get("code"), reason)
                self._method, self.is_over = None, True
            case {"id": self._number, "result": result} if self._method is not None:
                self._method = None
                with suppress(StopIteration):
                    self._request(*self._script.send(mapping(result)))

    def _refused(self, code: object, reason: str) -> ProviderError:
        return ProviderError(reason)
