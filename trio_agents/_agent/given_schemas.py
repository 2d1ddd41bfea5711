"""An output that is declared as a JSON Schema, rather than as a type."""

from __future__ import annotations

import copy
import itertools
import json
import re
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any
from urllib.parse import quote

import jsonschema
import referencing
import referencing.exceptions
import referencing.jsonschema

from trio_agents._convert import jsontext
from trio_agents._convert.bounds import schema_pattern
from trio_agents._convert.jsonable import Invalid
from trio_agents._convert.schema import Schema, subschemas
from trio_agents._values.errors import CompositionError

_FAULTS_SHOWN = 10
_FAULT_LENGTH = 300


def checked(given: Schema, agent: str) -> Schema:
    """A copy of ``given``. Raises `CompositionError` unless it is a whole and valid schema."""
    try:
        schema: Schema = json.loads(json.dumps(given, allow_nan=False))
        _dialect(schema).check_schema(schema, format_checker=_formats(schema))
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
    nodes = subschemas(schema)
    try:
        # To find which are unevaluated, jsonschema tries these patterns with `re`.
        for node in nodes if any("unevaluatedProperties" in node for node in nodes) else ():
            list(map(re.compile, node.get("patternProperties", ())))
    except re.error as error:
        raise CompositionError(
            f"The output schema of {agent!r} has the pattern {error.pattern!r} for names, which "
            "unevaluatedProperties cannot follow. Mend the schema to use additionalProperties."
        ) from None
    _resolve_references(schema, agent)
    return schema


def _resolve_references(schema: Schema, agent: str) -> None:
    """Check each reference, and make it a pointer from the top if an ``$id`` gives it its meaning.

    Providers know no other kind, and only a pointer survives when the schema is put in another.
    """
    root = referencing.Resource.from_contents(schema, referencing.jsonschema.DRAFT202012)
    top = referencing.Registry().resolver_with_root(root)
    scopes = [(root, top)]
    for resource, resolver in scopes:
        scopes += [(inner, resolver.in_subresource(inner)) for inner in resource.subresources()]
    resolvers = {id(resource.contents): resolver for resource, resolver in scopes}
    nodes = subschemas(schema)
    holders = [node for node in nodes if isinstance(node.get("$ref"), str)]
    try:
        targets = [resolvers.get(id(node), top).lookup(node["$ref"]).contents for node in holders]
    except referencing.exceptions.Unresolvable as error:
        raise CompositionError(
            f"The output schema of {agent!r} refers to {error.ref!r}, which is not in it. "
            'Nothing is fetched: put it under "$defs".'
        ) from None
    named = [resource.contents for resource, _ in scopes[1:] if resource.id()]
    is_dynamic = any(node.keys() & {"$dynamicRef", "$recursiveRef"} for node in nodes)
    if not is_dynamic and (named or any(node["$ref"][:1] != "#" for node in holders)):
        pointers = dict(_pointers(schema, "#"))
        for node, target in zip(holders, targets, strict=True):
            node["$ref"] = pointers[id(target)]
        for node in named:
            del node["$id" if "$id" in node else "id"]


def _pointers(data: object, pointer: str) -> Iterator[tuple[int, str]]:
    yield id(data), pointer
    if isinstance(data, dict | list):
        for key, item in data.items() if isinstance(data, dict) else enumerate(data):
            step = str(key).replace("~", "~0").replace("/", "~1")
            yield from _pointers(item, f"{pointer}/{quote(step, safe='$')}")


def checker(schema: Schema) -> Callable[[object], None]:
    """A function that raises `Invalid`, in words meant for the model, for data that breaks it."""
    dialect, formats = _dialect(schema), _formats(schema)
    schema = copy.deepcopy(schema)
    for node in subschemas(schema):
        if _dialect(node) is dialect:
            node.pop("$schema", None)  # at which jsonschema would go back to its own keywords
    extend: Any = jsonschema.validators.extend  # which has no annotations
    # With a registry of its own, it never fetches a reference.
    validator = extend(dialect, _KEYWORDS)(
        schema, registry=referencing.Registry(), format_checker=formats
    )

    def check(data: object) -> None:
        errors = itertools.islice(validator.iter_errors(data), _FAULTS_SHOWN)
        faults = [f"{error.message[-_FAULT_LENGTH:]} @ {error.json_path}" for error in errors]
        if faults:
            raise Invalid("; ".join(faults))

    return check


def _multiple_of(validator: Any, step: float, number: object, schema: Schema) -> Iterator[Any]:
    # As the numbers were written. In binary, 19.99 is no multiple of 0.01.
    if validator.is_type(number, "number") and Fraction(str(number)) % Fraction(str(step)):
        yield jsonschema.ValidationError(f"{number} is not a multiple of {step}")


def _pattern(validator: Any, pattern: str, text: Any, schema: Schema) -> Iterator[Any]:
    if validator.is_type(text, "string") and not _matches(pattern, text):
        yield jsonschema.ValidationError(f"{text!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, patterns: Any, data: Any, schema: Schema) -> Iterator[Any]:
    if validator.is_type(data, "object"):
        for pattern, name in itertools.product(patterns, data):
            if _matches(pattern, name):
                yield from validator.descend(data[name], patterns[pattern], path=name)


def _additional_properties(validator: Any, rule: Any, data: Any, schema: Schema) -> Iterator[Any]:
    if validator.is_type(data, "object"):
        patterns = schema.get("patternProperties", ())
        rest = {k: item for k, item in data.items() if not any(_matches(p, k) for p in patterns)}
        usual = jsonschema.Draft202012Validator.VALIDATORS["additionalProperties"]
        yield from usual(validator, rule, rest, {"properties": schema.get("properties", {})})


_KEYWORDS = {
    "multipleOf": _multiple_of,
    "pattern": _pattern,
    "patternProperties": _pattern_properties,
    "additionalProperties": _additional_properties,
}


def _matches(pattern: str, text: str) -> bool:
    return schema_pattern(pattern)(jsontext.well_formed(text)) is not None


def _formats(schema: Schema) -> jsonschema.FormatChecker:
    formats = copy.deepcopy(_dialect(schema).FORMAT_CHECKER)
    formats.checks("regex", re.error)(
        lambda text: not isinstance(text, str) or schema_pattern(text)
    )
    return formats  # type: ignore[no-any-return]


def _dialect(schema: Schema) -> Any:
    return jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
