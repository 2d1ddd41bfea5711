"""An agent's declared output: what the model is asked for, and how its answer is read."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import Any

import attrs

from trio_agents._convert import jsontext
from trio_agents._convert.annotations import plain
from trio_agents._convert.bounds import is_rule, notes_of
from trio_agents._convert.jsonable import Invalid
from trio_agents._convert.schema import Schema, is_object, moved_to
from trio_agents._values.checks import schema_of

# Providers want an object at the top, so anything else is asked for under this key.
WRAPPER = "value"

# JSON cannot hold a raw line break in a string, so a fence that starts a line is never inside one.
_FENCE = re.compile(r"^[ \t]*```[\w+-]*[ \t]*\r?$", re.MULTILINE)


@attrs.frozen(eq=False, repr=False)
class Output:
    kind: Any
    schema: Schema | None
    """Of an object, or ``None`` for text."""
    is_wrapped: bool = False
    _check: Callable[[object], None] | None = None
    """For an output that was declared as a JSON Schema, what raises `Invalid` if data breaks it."""

    @classmethod
    def of(cls, kind: Any, agent: str) -> Output:
        """Raises `CompositionError` if ``kind`` cannot be described."""
        if isinstance(kind, dict):
            return cls._of_schema(kind, agent)
        if plain(kind) is str and not any(map(is_rule, notes_of(kind))):
            return cls(kind, None)
        schema = schema_of(kind, f"{agent}.output")
        if is_object(kind):
            return cls(kind, schema)
        return cls(kind, _wrapped(schema), is_wrapped=True)

    @classmethod
    def _of_schema(cls, given: Schema, agent: str) -> Output:
        from trio_agents._agent import given_schemas  # which imports jsonschema

        schema = given_schemas.checked(given, agent)
        check = given_schemas.checker(schema)
        if schema.get("type") == "object":
            return cls(Any, schema, check=check)
        moved = moved_to(f"#/properties/{WRAPPER}", schema, but=("#/$defs/",))
        return cls(Any, _wrapped(moved), is_wrapped=True, check=check)

    def read(self, text: str) -> Any:
        """The value in a model's answer. Raises `Invalid`, in words meant for the model."""
        if self.schema is None:
            return text
        try:
            data = _parse(text)
        except ValueError as error:
            if not self.is_wrapped or "enum" not in self.schema["properties"][WRAPPER]:
                raise Invalid(f"it is not JSON ({error})") from None
            data = text.strip()  # a bare label
        return self.convert(data)

    def convert(self, data: object) -> Any:
        """The same, from JSON data. The wrapper may be left out."""
        from trio_agents._convert.strict import STRICT, structure

        if self.is_wrapped and isinstance(data, dict) and data.keys() == {WRAPPER}:
            data = data[WRAPPER]
        if self._check is not None:
            self._check(data)
            return data
        return structure(STRICT, data, self.kind)


def _wrapped(schema: Schema) -> Schema:
    inner = {key: value for key, value in schema.items() if key != "$defs"}
    wrapper = {
        "type": "object",
        "properties": {WRAPPER: inner},
        "required": [WRAPPER],
        "additionalProperties": False,
    }
    if "$defs" in schema:
        wrapper["$defs"] = schema["$defs"]
    return wrapper


def _parse(text: str) -> object:
    text = text.strip()
    pieces = _FENCE.split(text)
    if len(pieces) == 3:  # one fenced block, perhaps with a sentence around it
        text = pieces[1]
    elif text.startswith("```") and text.endswith("```"):
        text = text[3:-3].removeprefix("json")
    return jsontext.loads(text)


# Reading a typed answer that is still arriving, in time proportional to its length.


# Parsing at every token is quadratic. So a long answer is parsed when it has grown by a fraction.
_LONG = 1024
_FRACTION = 32


class PartialReader:
    def __init__(self, *, is_wrapped: bool) -> None:
        self._is_wrapped = is_wrapped
        self._text = bytearray()
        self._parsed_at = 0
        self._shown = ""

    def feed(self, piece: str) -> list[object]:
        """A list of the JSON data so far, or an empty one if there is nothing new."""
        self._text += piece.encode(errors="replace")
        grown = len(self._text) - self._parsed_at
        if len(self._text) > _LONG and grown < self._parsed_at // _FRACTION:
            return []
        return self.flush()

    def flush(self) -> list[object]:
        import jiter  # only a reader of partial answers needs it

        self._parsed_at = len(self._text)
        try:
            data = jiter.from_json(
                self._json(), partial_mode="trailing-strings", allow_inf_nan=False
            )
            # Kept as text, since the reader may change the value. This also refuses 1e999.
            shown = json.dumps(data, allow_nan=False)
        except ValueError:  # not JSON so far; the whole answer is judged when it has come
            return []
        if self._is_wrapped and isinstance(data, dict) and data.keys() <= {WRAPPER}:
            if not data:
                return []
            data = data[WRAPPER]
        if shown == self._shown:
            return []
        self._shown = shown
        return [data]

    def _json(self) -> bytes:
        text = bytes(self._text).lstrip()
        if text.startswith((b"{", b"[")):
            return text
        _, fence, fenced = text.partition(b"```")
        if not fence:
            return text
        return fenced.partition(b"\n")[2].partition(b"\n```")[0]
