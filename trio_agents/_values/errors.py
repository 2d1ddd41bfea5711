"""The errors that a run can end with."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from trio_agents._values.usage import NO_USAGE, Usage

if TYPE_CHECKING:
    from trio_agents._values.continuation import Continuation


class AgentError(Exception):
    """The base of the library's errors.

    An error may come from another agent than the one that holds the conversation. It then has that
    agent's continuation, unless the flow was given one.
    """

    stage: str | None = None
    """The name of the stage that failed, which the message starts with."""
    continuation: Continuation | None = None
    """From an agent or a flow that holds one, its conversation as it stood, fit to be sent."""
    was_sent: bool = True
    """False if a request was refused on our side, for want of a key, say, and so is not counted."""
    where: str = ""
    """Which item of a ``map`` it came from, in words, which the message ends with."""
    _usage: Usage | None = None

    @property
    def usage(self) -> Usage:
        """What had been spent by the run, or the stage, that the error came out of."""
        return self._usage or NO_USAGE

    @usage.setter
    def usage(self, usage: Usage) -> None:
        self._usage = usage

    def __str__(self) -> str:
        message = super().__str__()
        if self.where:
            message += f" ({self.where})"
        return message if self.stage is None else f"{self.stage}: {message}"


class CompositionError(AgentError, ValueError):
    """A stage, tool or setting was put together in a way that cannot work."""


class ContinuationError(AgentError, ValueError):
    """A continuation or snapshot is malformed, cannot be stored, or does not belong here."""


class ProviderError(AgentError):
    """A model request failed.

    ``status`` is the HTTP status, if there was one. ``retryable`` says whether the same request
    could succeed later, and ``retry_after`` how many seconds the provider asked us to wait.

    Groq, Gemini and Ollama check a tool call themselves, and send an error if it is bad. An agent
    treats that as any other bad call: it tells the model, which tries again.
    """

    request_id: str | None = None
    """The provider's id for the request, which its support will ask for."""
    partial: bool = False
    """Whether some of the reply had been delivered, so that another attempt would repeat it."""

    def __init__(
        self,
        message: str,
        *,
        status: int | None = None,
        retryable: bool = False,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.retryable = retryable
        self.retry_after = retry_after


class IncompleteResponse(ProviderError):
    """The stream was cut, or the answer ran into the token limit."""


class Refusal(ProviderError):
    """The model, or the provider's filter, declined to answer."""


class ContextOverflow(ProviderError):
    """The conversation is longer than the model's context window."""


class OutputError(AgentError):
    """No valid output could be had."""


class BudgetExceeded(AgentError):
    """A budget, or a loop's ``max_rounds``, is used up."""

    _owner: int | None = None


def overrun(message: str, depth: int) -> BudgetExceeded:
    """The error for the budget of an invocation at ``depth``. Only stages above may absorb it."""
    error = BudgetExceeded(message)
    error._owner = depth
    return error


def binds(error: BaseException, depth: int) -> bool:
    """Whether ``error`` is, or holds, the overrun of a budget that encloses ``depth``."""
    if isinstance(error, BaseExceptionGroup):
        return any(binds(member, depth) for member in error.exceptions)
    owner = error._owner if isinstance(error, BudgetExceeded) else None
    return isinstance(owner, int) and owner <= depth  # one from a snapshot may hold anything


class Blocked(AgentError):
    """A guard has refused some text. Its ``reason`` may be shown to the user."""

    def __init__(self, reason: str = "That is not allowed.") -> None:
        super().__init__(reason)
        self.reason = reason


class CommandError(AgentError):
    """A command could not start, failed, or printed what it should not have.

    ``returncode`` is ``None`` if no exit status is known. ``stdout`` and ``stderr`` hold what was
    captured.
    """

    def __init__(
        self,
        message: str,
        *,
        returncode: int | None = None,
        stdout: bytes = b"",
        stderr: bytes = b"",
    ) -> None:
        super().__init__(message)
        self.returncode = returncode
        self.stdout = stdout
        self.stderr = stderr


class AllFailed(AgentError, ExceptionGroup[Exception]):
    """Every branch of a race failed. ``exceptions`` has their errors in written order."""

    def derive(self, excs: Sequence[Any], /) -> Any:
        part = AllFailed(self.message, excs)
        part.__dict__.update(self.__dict__)
        return part


class ToolError(Exception):
    """Raise this in a tool or in ``validate`` to tell the model what went wrong, and go on."""
