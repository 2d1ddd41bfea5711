"""JSON Schemas, adapted to what each provider accepts. No I/O."""

from __future__ import annotations

import functools
import graphlib
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias, TypeVar

from trio_agents._convert.schema import subschemas
from trio_agents.models._shared.encoding import dumps
from trio_agents.models._shared.families import CLAUDE_OPTIONAL, CLAUDE_UNIONS
from trio_agents.models._shared.shapes import JSON, WRONG_SHAPE, without

T = TypeVar("T")
Schema: TypeAlias = Mapping[str, Any]
Way: TypeAlias = Literal["json_schema", "json_object", "words"]
"""The ways to ask for typed output, best first. The last two tell the schema `in_words`."""

_REMARKS = {"$schema", "$id", "$comment", "discriminator", "deprecated", "readOnly", "writeOnly"}
_STRUCTURE = {"type", "title", "description", "properties", "required", "additionalProperties"}
_STRUCTURE |= {"items", "enum", "const", "anyOf", "$ref", "$defs", "definitions"}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_BOUNDS |= {"minItems", "maxItems"}
# These can be told to the model in words, where its provider cannot enforce them.
_CONSTRAINTS = _BOUNDS | {"pattern", "format", "minLength", "maxLength", "uniqueItems"}
_CONSTRAINTS |= {"default", "examples", "contentEncoding", "contentMediaType"}
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
# What OpenAI's regular expressions lack: lookarounds, and references to a group.
_BACKTRACKING = r"\(\?(<?[=!]|P=)|\\[1-9k]"
_CACHE_SIZE = 1024


class _Inexpressible(Exception):
    pass


def _by_identity(adapt: Callable[[Schema], T]) -> Callable[[Schema], T]:
    """An agent sends the same schema objects with every request."""
    cache: dict[int, tuple[Schema, T]] = {}  # it holds the schema, so that the id stays taken

    @functools.wraps(adapt)
    def cached(schema: Schema) -> T:
        if (found := cache.get(id(schema))) is None:
            if len(cache) >= _CACHE_SIZE:
                cache.clear()
            found = cache[id(schema)] = schema, adapt(schema)
        return found[1]

    return cached


@_by_identity
def plain(schema: Schema) -> JSON:
    """The schema with the root that every provider wants: an object, with properties."""
    root = without(dict(schema), "$schema")
    match root.get("$ref", "").split("/"):
        case ["#", holder, name] if name in root.get(holder, ()):  # Pydantic's recursive models
            root = root[holder][name] | without(root, "$ref")
    return root | {"type": "object", "properties": root.get("properties") or {}}


@_by_identity
def openai_strict(schema: Schema) -> JSON | None:
    """The schema for OpenAI's strict mode, or ``None`` if it cannot be put that way."""

    def adapt(node: JSON) -> JSON:
        node = _closed(_simple_pattern(node), enforced=_BOUNDS | {"pattern"})
        return node | {"required": list(node["properties"])} if "properties" in node else node

    return _strict(schema, adapt)


@_by_identity
def openai_strict_tool(schema: Schema) -> JSON | None:
    """As `openai_strict`, unless that would make the model pass arguments that are optional."""

    def check(node: JSON) -> JSON:
        if set(node.get("properties", ())) != set(node.get("required", ())):
            raise _Inexpressible
        return node

    return openai_strict(schema) if _strict(schema, check) else None


@_by_identity
def openai_loose(schema: Schema) -> JSON:
    """The schema for OpenAI outside strict mode."""
    return _walk(plain(schema), _simple_pattern)


@_by_identity
def openai_loose_tool(schema: Schema) -> JSON:
    """As `openai_loose`. A tool's arrays are checked even then."""
    return _walk(openai_loose(schema), _with_items)


@_by_identity
def anthropic_strict(schema: Schema) -> JSON | None:
    """The schema for Anthropic's structured output, or ``None`` if it cannot be put that way."""
    if _is_recursive(plain(schema)):
        return None
    unions = optional = 0

    def adapt(node: JSON) -> JSON:
        nonlocal unions, optional
        node = _closed(node, enforced=set())
        unions += len(node.get("anyOf", ())) > 1 or isinstance(node.get("type"), list)
        optional += len(node.get("properties", {}).keys() - node.get("required", ()))
        if unions > CLAUDE_UNIONS or optional > CLAUDE_OPTIONAL:
            raise _Inexpressible
        return node

    return _strict(schema, adapt)


@_by_identity
def gemini(schema: Schema) -> JSON:
    """The schema in the subset of JSON Schema that Gemini documents."""

    def adapt(node: JSON) -> JSON:
        node = without(node, *_REMARKS)
        if "const" in node:
            node = without(node, "const") | {"enum": [node["const"]]}
        enforced = {"minimum", "maximum", "minItems", "maxItems", "format"}
        return _lone_ref(_described(_with_items(_typed(node)), _CONSTRAINTS - enforced))

    return _walk(plain(schema), adapt)


@_by_identity
def anthropic_tool(schema: Schema) -> JSON:
    """Anthropic refuses alternatives at the root of a tool's schema, so they go into words."""
    root = plain(schema)
    words = {"anyOf", "oneOf", "allOf"}
    branches = [
        b for word in sorted(words & root.keys()) for b in root[word] if isinstance(b, dict)
    ]
    inner = {name: item for b in branches for name, item in b.get("properties", {}).items()}
    return _described(root | {"properties": inner | root["properties"]}, words)


def openai_output(schema: Schema) -> JSON:
    strict = openai_strict(schema)
    name = re.sub(r"[^A-Za-z0-9_-]", "_", str(schema.get("title") or "output"))[:64]
    return {"name": name, "schema": strict or openai_loose(schema), "strict": strict is not None}


def in_words(instructions: str, schema: Schema) -> str:
    """The instructions for a model whose provider cannot hold it to the schema."""
    demand = "Give your final answer as one JSON object, and nothing else, in this schema:"
    return f"{instructions}\n\n{demand}\n{dumps(plain(schema)).decode()}".lstrip()


def _strict(schema: Schema, adapt: Callable[[JSON], JSON]) -> JSON | None:
    try:
        root = _walk(plain(schema), adapt)
    except (_Inexpressible, *WRONG_SHAPE):  # an MCP server's schema may be of any draft, or none
        return None
    return None if "anyOf" in root or "enum" in root else root


def _walk(schema: JSON, adapt: Callable[[JSON], JSON]) -> JSON:
    """A copy with ``adapt`` applied to each subschema, the inner ones first."""
    root: JSON = json.loads(dumps(schema))  # unlike a deep copy, it has no node in two places
    for node in reversed(subschemas(root)):
        adapted = adapt(dict(node))
        node.clear()
        node.update(adapted)
    return root


def _closed(node: JSON, enforced: set[str]) -> JSON:
    """One subschema in the subset that constrained decoders take."""
    node = _typed(without(node, *_REMARKS))
    for word in ("oneOf", "allOf"):
        if word in node and "anyOf" not in node and (word == "oneOf" or len(node[word]) == 1):
            node = without(node, word) | {"anyOf": node[word]}
    enforced = enforced | ({"format"} if node.get("format") in _FORMATS else set())
    node = _lone_ref(_described(node, _CONSTRAINTS - enforced))
    kinds = node["type"] if isinstance(node.get("type"), list) else [node.get("type")]
    inner = [*node.get("properties", {}).values(), *node.get("anyOf", ())]
    if (
        node.keys() - _STRUCTURE - enforced
        or not node.keys() & {"type", "anyOf", "$ref"}
        or not re.fullmatch(r"#(/(\$defs|definitions)/[^/]+)?", node.get("$ref", "#"))
        or not all(isinstance(item, dict) for item in inner)
        or ("array" in kinds and not isinstance(node.get("items"), dict))
    ):
        raise _Inexpressible
    if "object" not in kinds:
        return node
    if node.get("additionalProperties", "properties" not in node) is not False:
        raise _Inexpressible  # a mapping with keys of the model's choice
    return {"properties": {}} | node | {"additionalProperties": False}


def _simple_pattern(node: JSON) -> JSON:
    keys = node.get("patternProperties")
    if isinstance(keys, dict) and any(re.search(_BACKTRACKING, key) for key in keys):
        node = _described(node, {"patternProperties", "additionalProperties"})
    pattern = node.get("pattern")
    if isinstance(pattern, str) and re.search(_BACKTRACKING, pattern):
        return _described(node, {"pattern"})
    return node


def _with_items(node: JSON) -> JSON:
    """An array with a schema for its ``items``, which is demanded even of a tuple."""
    kind = node.get("type")
    is_array = kind == "array" or (isinstance(kind, list) and "array" in kind)
    if not (is_array or "prefixItems" in node) or isinstance(node.get("items"), dict):
        return node
    first, rest = node.get("prefixItems"), node.get("items")
    if isinstance(rest, list):  # as drafts before 2020 wrote a tuple
        first, rest = rest, node.get("additionalItems")
        node = without(node, "additionalItems") | {"prefixItems": first}
    if not isinstance(first, list) or not first:
        return node | {"items": {}}
    if rest is False:
        node = {"maxItems": len(first)} | node
    elif node.get("maxItems") != len(first):
        return node | {"items": rest if isinstance(rest, dict) else {}}
    # No item can follow, so this adds no rule. It tells the types to whoever ignores prefixItems.
    kinds = [item for at, item in enumerate(first) if item not in first[:at]]
    if len(kinds) == 1 and isinstance(kinds[0], dict):
        return node | {"items": kinds[0]}
    return node | {"items": {"anyOf": kinds}}


def _typed(node: JSON) -> JSON:
    values = [node["const"]] if "const" in node else node.get("enum")
    if "type" in node or not isinstance(values, list):
        return node
    kinds = list(dict.fromkeys(_TYPES.get(type(value)) for value in values))
    if not kinds or None in kinds:
        return node
    return {"type": kinds[0] if len(kinds) == 1 else kinds} | node


def _described(node: JSON, keys: set[str]) -> JSON:
    moved = [f"{key}: {dumps(node[key]).decode()}" for key in node if key in keys]
    if not moved:
        return node
    description = f"{node.get('description', '')} ({', '.join(moved)})".lstrip()
    return without(node, *keys) | {"description": description}


def _lone_ref(node: JSON) -> JSON:
    """Providers refuse a ``$ref`` with anything beside it."""
    if "$ref" not in node or len(node) == 1 or "anyOf" in node:
        return node
    return without(node, "$ref") | {"anyOf": [{"$ref": node["$ref"]}]}


def _is_recursive(root: JSON) -> bool:
    def references(node: object) -> set[str]:
        own = without(node, "$defs", "definitions") if isinstance(node, dict) else {}
        return set(re.findall(r'"\$ref":"([^"]*)"', dumps(own).decode()))

    graph = {"#": references(root)}
    for holder in ("$defs", "definitions"):
        graph |= {f"#/{holder}/{k}": references(v) for k, v in root.get(holder, {}).items()}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError:
        return True
    return False
