"""What a failed launch of a CLI raises: its own words, and whether to try again. No I/O."""

from __future__ import annotations

import re

from trio_agents._values.errors import AgentError, CommandError, IncompleteResponse, ProviderError
from trio_agents.coding._clis.dialect import Dialect
from trio_agents.models._shared.failures import may_pass
from trio_agents.processes import Command

QUOTED = 2000
"""The most characters of a CLI's words that an error quotes."""

_NO_KEY = re.compile(r"key|token|credential|variable|auth|log.?in|sign.?in|\b40[13]\b", re.I)
# Only `claude` reports an HTTP status as data. The others give a sentence, which has the status in
# it if there was one.
_STATUS = re.compile(
    r"""(?:^|\b(?:status(?:.code)?|http|error|code)\b["':=( ]{1,4})([45]\d\d)\b""", re.IGNORECASE
)
_OUTAGE = re.compile(
    r"rate.?limit|too many requests|throttl|resource.?exhausted|overloaded|high demand|at capacity"
    r"|(server|internal).?error|(service|temporarily).?unavailable|bad gateway|timed.?out|timeout"
    r"|(connection|network).?(error|failed|refused|reset|closed|lost)|fetch failed|socket hang up"
    r"|stream (disconnected|ended|closed)|error sending request|ECONN|EAI_AGAIN|^terminated",
    re.IGNORECASE,
)
# These often come with a 429, but need money or another day.
_USED_UP = re.compile(
    r"insufficient.quota|billing|usage.?limit|quota exceeded|credit balance|out of credits",
    re.IGNORECASE,
)


def failure_of(dialect: Dialect, command: Command, stray: bytes, *, has_env: bool) -> AgentError:
    """Why ``command`` gave no answer.

    :param stray: The last line that it printed which was not an event.
    :param has_env: Whether the user chose its environment.
    """
    name, status = dialect.label, command.returncode
    notes = []
    if dialect.earlier and dialect.session is None:
        notes.append("If its session is gone, pass continuation.portable() to start a new one.")
    if not has_env and _NO_KEY.search(f"{dialect.failure} {command.stderr!r}"):
        notes.append("Of your secrets it gets only its provider's. Pass env= to give it more.")
    if stray:
        notes.append(f"It printed this, not JSON: {stray.decode(errors='replace')!r}.")
    if tail := command.stderr.decode(errors="replace").strip()[-QUOTED:]:
        notes.append(f"Its stderr ended:\n{tail}")
    if (reported := dialect.failure) is not None:
        headline = f"{name} failed, with exit status {status}: {str(reported)[:QUOTED]}"
        return _classified(reported, "\n".join([headline, *notes]))
    if status == 0 and not stray:
        headline = f"{name} exited before its answer was complete. Retry to carry on."
        return IncompleteResponse("\n".join([headline, *notes]), retryable=True)
    headline = f"{name} exited with status {status}{'' if status else ' and no answer'}."
    message = "\n".join([headline, *notes])
    return CommandError(message, returncode=status, stdout=stray, stderr=command.stderr)


def _classified(reported: ProviderError, message: str) -> ProviderError:
    """A failure that a CLI reported, with its HTTP status if it said, and whether to retry."""
    said, status = str(reported), reported.status
    if status is None and (found := _STATUS.search(said)):
        status = int(found[1])
    is_passing = bool(_OUTAGE.search(said)) if status is None else may_pass(status)
    retryable = is_passing and type(reported) is ProviderError and not _USED_UP.search(said)
    return type(reported)(message, status=status, retryable=retryable)
