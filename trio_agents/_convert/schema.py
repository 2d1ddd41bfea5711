"""The JSON Schema of a type: a description of exactly what `strict` accepts.

And `subschemas`, for whoever reads or rewrites a schema, ours or a stranger's.
"""

from __future__ import annotations

import enum
import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ForwardRef, get_args, get_origin
from urllib.parse import unquote

import attrs

from trio_agents._convert import annotations as kinds
from trio_agents._convert import bounds, jsontext
from trio_agents._convert.docstrings import describe
from trio_agents._convert.jsonable import STRINGS, choices, jsonable
from trio_agents._secrets import blank, secrets_in

Schema = dict[str, Any]

LONGEST_DEFAULT = 2000
"""In bytes of JSON. A default is sent with every request, so a longer one is left out."""

_SCALARS = {bool: "boolean", int: "integer", float: "number", str: "string", type(None): "null"}
# The keywords of any draft that hold schemas: one or a list of them, and several by name.
_HOLDS = {"items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"}
_HOLDS |= {"additionalProperties", "unevaluatedProperties", "propertyNames", "contentSchema"}
_HOLDS |= {"anyOf", "oneOf", "allOf", "not", "if", "then", "else"}
_HOLDS_BY_NAME = {"properties", "patternProperties", "dependentSchemas", "dependencies"}
_HOLDS_BY_NAME |= {"$defs", "definitions"}


def subschemas(schema: Schema) -> list[Schema]:
    """``schema`` and each schema in it, once, the outer ones first. They are not copies.

    A dict is a schema if a keyword holds it as one, or a ``$ref`` points to it. So a property that
    is called "type" is never taken for a keyword, nor a "$ref" in a default for a reference.
    """
    found: dict[int, Schema] = {}
    waiting: list[object] = [schema]
    for node in waiting:
        if isinstance(node, list):
            waiting += node
        elif isinstance(node, dict) and id(node) not in found:
            found[id(node)] = node
            for keyword, value in node.items():
                if keyword in _HOLDS:
                    waiting.append(value)
                elif keyword in _HOLDS_BY_NAME and isinstance(value, dict):
                    waiting += value.values()
                elif keyword == "$ref" and isinstance(value, str) and value.startswith("#/"):
                    waiting.append(pointed_to(value, schema))
    return list(found.values())


def pointed_to(pointer: str, node: Any) -> object:
    """What a reference such as ``#/$defs/a`` leads to from ``node``, or ``None``."""
    try:
        for step in unquote(pointer).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            node = node[int(key)] if isinstance(node, list) else node[key]
    except (LookupError, TypeError, ValueError):
        return None
    return node


def moved_to(pointer: str, schema: Mapping[str, Any], *, but: tuple[str, ...] = ()) -> Schema:
    """A copy that means the same at ``pointer`` in a larger schema.

    References that start with one of ``but`` stay, for parts that the caller leaves at the top.
    """
    moved: Schema = jsonable(schema)
    for key in "$schema", "$id":
        moved.pop(key, None)
    for node in subschemas(moved):
        target = node.get("$ref")
        if isinstance(target, str) and f"{target}/".startswith("#/") and not target.startswith(but):
            node["$ref"] = pointer + target[1:]
    return moved


def json_schema(kind: Any, where: str) -> Schema:
    """Describe ``kind``, or raise a `TypeError` that calls it ``where``."""
    describer = _Describer()
    schema = describer.describe(kind, where)
    describer.tag_look_alikes()
    # Providers want to see the object at the top.
    schema = describer.resolve(schema) | {key: schema[key] for key in schema if key != "$ref"}
    return {**schema, "$defs": describer.definitions} if describer.definitions else schema


def annotate(schema: Schema, notes: Mapping[str, str], defaults: Mapping[str, object]) -> None:
    """Add to each property of an object's schema what a docstring says of it, and its default."""
    for name, described in schema["properties"].items():
        said = dict.fromkeys(filter(None, [notes.get(name), described.get("description")]))
        if said:
            described["description"] = "\n".join(said)
        if name in defaults:
            described |= _default(defaults[name])
    drop_secret_defaults(schema)


def drop_secret_defaults(schema: Schema) -> None:
    """Remove each default that holds a secret, by its own name or by the environment's for it."""
    for node in subschemas(schema):
        for name, described in node.get("properties", {}).items():
            if isinstance(described, dict) and holds_secret(name, described.get("default")):
                del described["default"]


def holds_secret(name: str, data: object) -> bool:
    """Whether JSON data has a secret in it, at any depth."""
    named = list(_texts(data, (name,)))
    if not named:
        return False
    text = "\n".join(text for _, text in named)
    return blank(text, secrets_in(named, os.environ)) != text


def _texts(data: object, names: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """Each text in ``data``, under each of the names that it is inside of."""
    if isinstance(data, str):
        yield from ((name, data) for name in names)
    elif isinstance(data, list):
        for item in data:
            yield from _texts(item, names)
    elif isinstance(data, dict):
        for name, item in data.items():
            yield from _texts(item, (*names, name))


def _default(value: object) -> Schema:
    if isinstance(value, float) and not math.isfinite(value):
        return {}
    try:
        text = jsontext.dumps(jsonable(value))
    except (TypeError, ValueError):  # a sentinel, say, which the model could not pass
        return {}
    return {"default": jsontext.loads(text)} if len(text) <= LONGEST_DEFAULT else {}


def is_object(kind: Any) -> bool:
    """Whether ``kind`` is a class that JSON holds as an object with named fields."""
    kind = kinds.plain(kind)
    is_model = kinds.is_pydantic(kind) and not kind.__pydantic_root_model__
    return is_model or kinds.is_record(kind)


@attrs.define(eq=False, repr=False)
class _Describer:
    definitions: dict[str, Schema] = attrs.Factory(dict)
    # Classes and aliases are written in place. Only those that contain themselves are defined.
    _classes: set[Any] = attrs.Factory(set)
    _aliases: set[Any] = attrs.Factory(set)
    _recursive: dict[Any, str] = attrs.Factory(dict)
    _unions: list[list[Schema]] = attrs.Factory(list)

    def describe(self, kind: Any, where: str) -> Schema:
        bare = kinds.plain(kind)
        alias = kinds.alias_of(kind)
        if alias is None:
            schema = self._bare(bare, where)
        else:
            schema = self._once(alias, self._aliases, lambda: self._bare(bare, where))
        for note in bounds.enforced_notes(kind, where):
            schema |= bounds.keywords(note, bare, schema)
        return schema

    def _bare(self, kind: Any, where: str) -> Schema:
        if kind is Any or kind is object:
            return {}
        if kinds.is_literal(kind) or (isinstance(kind, type) and issubclass(kind, enum.Enum)):
            values = [value for _, value in choices(kind)]
            names = {self._bare(type(value), where)["type"] for value in values}
            return {"type": names.pop(), "enum": values} if len(names) == 1 else {"enum": values}
        if kind in _SCALARS:
            return {"type": _SCALARS[kind]}
        if kind in STRINGS:
            form = STRINGS[kind][1]
            return {"type": "string", "format": form} if form else {"type": "string"}
        for applies, method in [
            (kinds.is_union, self._union),
            (kinds.is_record, self._record),
            (kinds.is_array, self._array),
            (kinds.is_mapping, self._mapping),
            (kinds.is_pydantic, self._pydantic),
        ]:
            if applies(kind):
                return method(kind, where)
        if isinstance(kind, str | ForwardRef):
            raise _unresolved(where, repr(kind))
        raise TypeError(
            f"{where} has the type {kinds.name_of(kind)}, which JSON cannot describe. Use an attrs "
            "class, a dataclass, a TypedDict, a Pydantic model, or plain types in lists and dicts."
        )

    def _array(self, kind: Any, where: str) -> Schema:
        args = get_args(kind) or (Any, ...)
        if get_origin(kind) is tuple and args[-1] is not ...:
            items = [self.describe(arg, f"{where}[{at}]") for at, arg in enumerate(args)]
            size = len(items)
            return {"type": "array", "prefixItems": items, "minItems": size, "maxItems": size}
        return {"type": "array", "items": self.describe(args[0], f"{where}[]")}

    def _mapping(self, kind: Any, where: str) -> Schema:
        key, value = get_args(kind) or (str, Any)
        names = {"pattern": "^-?[0-9]+$"} if key is int else self.describe(key, f"A key of {where}")
        if names.pop("type", "string") != "string":
            raise TypeError(f"{where} has keys that JSON cannot hold. Use str or int keys.")
        schema = {"type": "object", "additionalProperties": self.describe(value, f"{where}[]")}
        return {**schema, "propertyNames": names} if names else schema

    def _record(self, kind: Any, where: str) -> Schema:
        # Where an alias comes round to itself through a class, the class gets the definition.
        outside, self._aliases = self._aliases, set()
        schema = self._once(kind, self._classes, lambda: self._fields(kind, where))
        self._aliases = outside
        return schema

    def _once(self, kind: Any, unfinished: set[Any], write: Callable[[], Schema]) -> Schema:
        if kind in unfinished:
            name = (get_origin(kind) or kind).__name__
            self._recursive.setdefault(kind, f"{name}{len(self._recursive) or ''}")
        else:
            unfinished.add(kind)
            schema = write()
            unfinished.remove(kind)
            if kind not in self._recursive:
                return schema
            self.definitions[self._recursive[kind]] = schema
        return {"$ref": f"#/$defs/{self._recursive[kind]}"}

    def _fields(self, kind: Any, where: str) -> Schema:
        try:
            fields = kinds.fields_of(kind)
        except NameError as error:
            raise _unresolved(where, str(error)) from None
        cls = get_origin(kind) or kind
        prose, _ = describe(cls, fields)
        notes: dict[str, str] = {}
        for base in reversed(cls.__mro__):
            notes |= describe(base, fields)[1]
        properties = {
            name: self.describe(field.kind, f"{where}.{name}") for name, field in fields.items()
        }
        schema = {
            "title": kinds.name_of(kind),
            **({"description": prose} if prose else {}),
            "type": "object",
            "properties": properties,
            "required": [name for name, field in fields.items() if field.required],
            "additionalProperties": False,
        }
        defaults = kinds.defaults_of(cls)
        for name, default in defaults.items():
            if kinds.is_field(default) and default.metadata:
                raise TypeError(
                    f"{where}.{name} has a Field() as its default, whose rules would not be "
                    "enforced. Write Annotated[type, Field(...)] = default."
                )
        annotate(schema, notes, defaults)
        return schema

    def _pydantic(self, kind: Any, where: str) -> Schema:
        try:
            schema: Schema = kind.model_json_schema()
        except Exception as error:
            raise TypeError(f"{where} has no JSON Schema: {error}") from error
        drop_secret_defaults(schema)
        for name, definition in schema.pop("$defs", {}).items():
            if self.definitions.setdefault(name, definition) != definition:
                raise TypeError(f"{where} holds a second class called {name}. Rename one.")
        return schema

    def _union(self, kind: Any, where: str) -> Schema:
        members = [self.describe(member, where) for member in get_args(kind)]
        self._unions.append(members)
        return {"anyOf": members}

    def tag_look_alikes(self) -> None:
        """Last, because a class that contains itself is not complete until then."""
        for members in self._unions:
            schemas = [self.resolve(member) for member in members]
            classes = [schema for schema in schemas if "properties" in schema]
            if any(itertools.starmap(_look_alike, itertools.combinations(classes, 2))):
                for member in (each for each in classes if kinds.TAG not in each["properties"]):
                    tag = {kinds.TAG: {"type": "string", "enum": [member["title"]]}}
                    member["properties"] = tag | member["properties"]
                    member["required"] = [kinds.TAG, *member.get("required", ())]

    def resolve(self, schema: Schema) -> Schema:
        return self.definitions[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema


def _look_alike(one: Schema, other: Schema) -> bool:
    """Whether some object could be valid as both."""
    for a, b in ((one, other), (other, one)):
        for name in a.get("required", ()):
            if name not in b["properties"]:
                if b.get("additionalProperties") is False:
                    return False
            elif _exclusive(a["properties"][name], b["properties"][name]):
                return False
    return True


def _exclusive(one: Schema, other: Schema) -> bool:
    ours, theirs = ([s["const"]] if "const" in s else s.get("enum") for s in (one, other))
    return bool(ours and theirs) and not any(value in (theirs or ()) for value in ours or ())


def _unresolved(where: str, detail: str) -> TypeError:
    return TypeError(
        f"The annotation of {where} cannot be resolved: {detail}. "
        "Define the type at the top level of its module, or do not write it as a string. "
        "One that contains itself must be a class, a `type` statement or a TypeAliasType."
    )
