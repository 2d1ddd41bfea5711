"""From a continuation to what a CLI is given: the session to resume, and a prompt. No I/O."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from trio_agents import CompositionError, Continuation, ContinuationError, File
from trio_agents._values.messages import (
    AssistantMessage,
    Message,
    SystemMessage,
    Text,
    ToolMessage,
    UserMessage,
)
from trio_agents.coding._clis.arguments import as_json
from trio_agents.coding._clis.dialect import JSON

HISTORY = "Our conversation so far, as JSON lines:"
CARRY_ON = "You have the conversation now. Carry on with it, using your own tools."
INTERRUPTED = (
    "Your last turn was interrupted, so some of what follows may have been done. "
    "Check, carry on, and give your whole answer."
)


def is_session_id(id: object) -> bool:
    """It becomes an argument, where it must be neither an option nor a path."""
    return isinstance(id, str) and re.fullmatch(r"\w[\w-]{0,199}", id) is not None


def session_of(continuation: Continuation) -> JSON | None:
    """The session to resume, or ``None`` if a new one must be told the history."""
    native = continuation.native
    if native is None or continuation.provider is None:
        return None
    if not (is_session_id(native.get("id")) and isinstance(native.get("cwd"), str)):
        raise ContinuationError(
            "The session in this continuation is damaged. Load an undamaged copy, or pass "
            "continuation.portable() to start a new session from the messages."
        )
    return native


def write_prompt(preamble: str, messages: Sequence[Message], session: JSON | None) -> str:
    """What the user has said since the last reply, after whatever else the session lacks."""
    replies = [at for at, m in enumerate(messages) if isinstance(m, AssistantMessage | ToolMessage)]
    if session is not None:
        # Its own replies have no calls. One that has brings a notice, or a background result.
        replies = [at for at in replies if _is_answer(messages[at])]
    split = replies[-1] + 1 if replies else 0
    pieces = [preamble]
    if session is None and split:
        pieces.append("\n".join([HISTORY, *(as_json(_as_data(m)) for m in messages[:split])]))
        if split == len(messages):  # as after a hand-off, when nobody has said anything new
            pieces.append(CARRY_ON)
    elif session is not None and session.get("interrupted"):
        pieces.append(INTERRUPTED)
    for message in messages[split:]:
        data = _as_data(message)
        pieces.append(data["text"] if data["role"] in ("system", "user") else as_json(data))
    prompt = "\n\n".join(filter(None, pieces))
    if not prompt.strip():
        raise CompositionError("There is nothing to send. Give an input that is not blank.")
    # A CLI would run "/clear" as a command of its own, even from stdin. Gemini takes "$" too.
    if prompt.lstrip().startswith(("/", "!", "$")):
        return f"Message:\n{prompt}"
    return prompt


def _is_answer(message: Message) -> bool:
    return isinstance(message, AssistantMessage) and not message.tool_calls


def _as_data(message: Message) -> JSON:
    match message:
        case SystemMessage():
            return {"role": "system", "text": message.text}
        case UserMessage():
            return {"role": "user", "text": _text(message.parts)}
        case AssistantMessage():
            calls = [{"name": c.name, "arguments": c.arguments} for c in message.tool_calls]
            return {"role": "assistant", "text": message.text} | ({"calls": calls} if calls else {})
        case ToolMessage():
            results = [
                {"name": r.name, "text": _text(r.parts), "is_error": r.is_error}
                for r in message.results
            ]
            return {"role": "tool", "results": results}


def _text(parts: Iterable[Text | File]) -> str:
    return "\n\n".join(part.text if isinstance(part, Text) else _file(part) for part in parts)


def _file(file: File) -> str:
    if file.text is None:
        raise CompositionError(
            f"A coding CLI is sent text alone, and {file.name or 'a file'} is {file.media_type}"
            f"{' at a URL' if file.url else ''}. Put it in the working folder, and name it."
        )
    return f"The file {file.name}:\n{file.text}" if file.name else file.text
