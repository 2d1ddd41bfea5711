"""Users' values as the content of a message."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Mapping
from typing import Any, cast

from trio_agents._convert import jsontext
from trio_agents._convert.shown import shown
from trio_agents._values.callbacks import call
from trio_agents._values.continuation import Continuation
from trio_agents._values.errors import CompositionError
from trio_agents._values.files import File
from trio_agents._values.messages import AssistantMessage, Text, UserMessage
from trio_agents._values.wording import CARRY_ON, is_the_users

_ANSWERS = "The answers so far, by who gave them:\n"


def opening(
    earlier: Continuation, input: object, answers: Mapping[str, object]
) -> list[UserMessage]:
    """The user's turn that follows ``earlier``, if it needs one."""
    if input is None and not earlier.messages:
        raise CompositionError("There is nothing to send. Give an input, or a continuation.")
    if input is None and not isinstance(earlier.messages[-1], AssistantMessage):
        return []
    try:
        parts = content(CARRY_ON if input is None else input)
        if answers:
            parts += _as_json(answers, heading=_ANSWERS)
    except TypeError as error:
        raise CompositionError(
            f"The input cannot be sent: {error}. Give text, Files, or a value that JSON can hold."
        ) from None
    return [UserMessage(parts)]


def without_answers(items: list[str | File]) -> list[str | File]:
    """Less the text that `opening` added for a forum, which a hook may have joined to the rest."""
    cut = [i.rsplit(_ANSWERS, 1)[0].removesuffix("\n") if isinstance(i, str) else i for i in items]
    return [item for item in cut if item]


async def resolve_instructions(
    instructions: Callable[[Any], object], input: object, earlier: Continuation
) -> str:
    if input is None:  # carrying on: the input is what was last asked
        input = next((m.text for m in reversed(earlier.messages) if is_the_users(m)), "")
    text = await call(instructions, input)
    if not isinstance(text, str):
        raise CompositionError(f"instructions= gave {text!r:.80}. It must give a string.")
    return text


def content(value: object, *, consume: bool = False) -> list[Text | File]:
    """Strings and files as they are, and anything else as JSON. Raises `TypeError`."""
    if type(value) is str:
        return [Text(value)]
    items: Any = value if isinstance(value, list | tuple) and value else [value]
    if not all(isinstance(item, str | Text | File) for item in items):
        return _as_json(value, consume=consume)
    return [Text(str.__str__(item)) if isinstance(item, str) else item for item in items]


def read_back(items: list[str | File], like: object, kind: Any) -> object:
    """The inverse of `content`: a value such as ``like``, a ``kind``, if the items make one."""
    from trio_agents._convert.strict import STORED, structure  # which imports cattrs

    given: Any = like if isinstance(like, list | tuple) else [like]
    if not all(isinstance(item, str | Text | File) for item in given):
        with contextlib.suppress(TypeError, ValueError):
            [text] = items
            return structure(
                STORED, json.loads(cast(str, text)), type(like) if kind is Any else kind
            )
    return items[0] if len(items) == 1 and given is not like else items


def result_content(value: object) -> list[Text | File]:
    """The same for what a tool returned, where a list of strings is data.

    It may also be an iterator. An input may not, since a retry would find it empty.
    """
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        return _as_json(value)
    return content(value, consume=True)


def _as_json(value: object, *, heading: str = "", consume: bool = False) -> list[Text | File]:
    """The JSON, and then each file that was in it. A label marks where the file stood."""
    labels: dict[File, str] = {}

    def label(item: object) -> object:
        if isinstance(item, File):
            what = item.name or item.media_type
            return labels.setdefault(item, f"[attached file {len(labels) + 1}: {what}]")
        return item.text if isinstance(item, Text) else item

    data = shown(value, first=label, consume=consume)
    return [Text(heading + jsontext.dumps(data).decode()), *labels]
