"""An output that is declared as a JSON Schema, rather than as a type."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

import jsonschema
import referencing
import referencing.exceptions
import referencing.jsonschema

from trio_agents._convert.forms import Invalid
from trio_agents._convert.schema import Schema
from trio_agents._data.errors import CompositionError

_FAULTS_SHOWN = 10
_FAULT_LENGTH = 300
# These hold data, in which a "$ref" is only a key.
_DATA_KEYWORDS = {"const", "default", "enum", "examples"}
# These hold schemas by name, and a name may be that of a keyword.
_NAMING_KEYWORDS = {"$defs", "definitions", "dependentSchemas", "patternProperties", "properties"}


def checked(given: Schema, agent: str) -> Schema:
    """A copy of ``given``. Raises `CompositionError` unless it is a whole and valid schema."""
    try:
        schema: Schema = json.loads(json.dumps(given, allow_nan=False))
        _dialect(schema).check_schema(schema)
    except (TypeError, ValueError, jsonschema.SchemaError) as error:
        raise CompositionError(
            f"The output of {agent!r} is a dict, but not a JSON Schema: "
            f"{getattr(error, 'message', error)}. Mend the schema, or give a type."
        ) from None
    if schema and not schema.keys() & _dialect(schema).VALIDATORS.keys():
        raise CompositionError(
            f"The output of {agent!r} is a dict, but not a JSON Schema: none of {list(schema)} is "
            'a keyword, so any answer would pass. Give the schema itself, with its "type".'
        )
    if "properties" in schema:
        schema.setdefault("type", "object")  # which is what its author meant
    resource = referencing.Resource.from_contents(schema, referencing.jsonschema.DRAFT202012)
    resolver = referencing.Registry().resolver_with_root(resource)
    for holder in _holders_of_references(schema):
        try:
            resolver.lookup(holder["$ref"])
        except referencing.exceptions.Unresolvable:
            raise CompositionError(
                f"The output schema of {agent!r} refers to {holder['$ref']!r}, which is not in it. "
                'Nothing is fetched: put it under "$defs".'
            ) from None
    return schema


def checker(schema: Schema) -> Callable[[object], None]:
    """A function that raises `Invalid`, in words meant for the model, for data that breaks it."""
    extend: Any = jsonschema.validators.extend  # which has no annotations
    dialect = extend(_dialect(schema), {"multipleOf": _multiple_of})
    # With a registry of its own, it never fetches a reference.
    validator = dialect(
        schema, registry=referencing.Registry(), format_checker=dialect.FORMAT_CHECKER
    )

    def check(data: object) -> None:
        errors = itertools.islice(validator.iter_errors(data), _FAULTS_SHOWN)
        faults = [f"{error.message[-_FAULT_LENGTH:]} @ {error.json_path}" for error in errors]
        if faults:
            raise Invalid("; ".join(faults))

    return check


def moved_to(pointer: str, schema: Schema) -> Schema:
    """A copy that means the same at ``pointer`` in a larger schema, with its ``$defs`` on top."""
    moved: Schema = json.loads(json.dumps(schema))
    for key in "$schema", "$id":
        moved.pop(key, None)
    for holder in _holders_of_references(moved):
        target = holder["$ref"]
        if target == "#" or (target.startswith("#/") and not target.startswith("#/$defs/")):
            holder["$ref"] = pointer + target[1:]
    return moved


def _multiple_of(validator: Any, step: float, number: object, schema: Schema) -> Iterator[Any]:
    # As the numbers were written. In binary, 19.99 is no multiple of 0.01.
    if validator.is_type(number, "number") and Fraction(str(number)) % Fraction(str(step)):
        yield jsonschema.ValidationError(f"{number} is not a multiple of {step}")


def _dialect(schema: Schema) -> Any:
    return jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)


def _holders_of_references(schema: object) -> Iterator[Schema]:
    values = [schema]
    for value in values:
        if isinstance(value, list):
            values += value
        elif isinstance(value, dict):
            if isinstance(value.get("$ref"), str):
                yield value
            for keyword, inner in value.items():
                if keyword in _NAMING_KEYWORDS and isinstance(inner, dict):
                    values += inner.values()
                elif keyword not in _DATA_KEYWORDS:
                    values.append(inner)
