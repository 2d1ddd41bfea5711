"""A server's list of tools, made fit to use. There is no I/O here.

One bad entry must not cost the others. The SDK refuses a whole list over one, and a provider
refuses every request that offers a malformed schema. So each entry is cut down to what we use,
mended where its meaning is plain, and otherwise left out with a warning.
"""

from __future__ import annotations

import functools
import logging
import operator
from typing import Any

from jsonschema import Draft4Validator, Draft7Validator

from trio_agents._convert import jsontext
from trio_agents._convert.schema import pointed_to, subschemas

_LOG = logging.getLogger("trio_agents.mcp")
_MAX_SCHEMA_DEPTH = 100  # which leaves room for the message around it
# Later drafts only add keywords to draft 7, which is much quicker to check.
_DRAFT_7 = Draft7Validator(Draft7Validator.META_SCHEMA)
_DRAFT_4 = Draft4Validator(Draft4Validator.META_SCHEMA)


class _UnusableTool(Exception):
    """The argument says why a tool cannot be offered."""


def usable_tools(entries: list[object], server: str, *, warn: bool = True) -> list[dict[str, Any]]:
    tools = []
    for entry in entries:
        try:
            tools.append(_mended(entry))
        except _UnusableTool as reason:
            name = entry.get("name") if isinstance(entry, dict) else entry
            level = logging.WARNING if warn else logging.DEBUG
            _LOG.log(
                level, "Left out the tool %.80r of the MCP server %s: %s.", name, server, reason
            )
    return tools


def _mended(entry: object) -> dict[str, Any]:
    if not isinstance(entry, dict):
        raise _UnusableTool("it is not an object")
    name = entry.get("name")
    if not (isinstance(name, str) and name and name == jsontext.well_formed(name)):
        raise _UnusableTool("it has no valid name")
    match entry.get("execution"):
        case {"taskSupport": "required"}:
            raise _UnusableTool("it can only run as an MCP task, which this client does not start")
    tool = {"name": name, "inputSchema": _object_schema(entry.get("inputSchema"))}
    for key in "description", "title":
        if isinstance(entry.get(key), str):
            tool[key] = jsontext.well_formed(entry[key])
    return tool


def _object_schema(schema: object) -> dict[str, Any]:
    if schema in (None, [], True):
        return {"type": "object"}
    if not isinstance(schema, dict):
        raise _UnusableTool("its inputSchema is not a JSON Schema")
    kind = schema.get("type") or "object"
    if kind != "object" and not (isinstance(kind, list) and "object" in kind):
        raise _UnusableTool(
            f"its inputSchema has the type {kind!r:.80}, and arguments are an object"
        )
    schema["type"] = "object"
    try:
        jsontext.check_depth(schema, _MAX_SCHEMA_DEPTH)
    except jsontext.TooDeep as error:
        raise _UnusableTool(f"in its inputSchema {error}") from None
    if not _DRAFT_7.is_valid(schema):
        _drop_blanks(schema)
        fault = next(_DRAFT_7.iter_errors(schema), None)
        if fault and not _DRAFT_4.is_valid(schema):
            raise _UnusableTool(f"its inputSchema is invalid at {fault.json_path:.200}")
    for part in subschemas(schema):
        pointer = part.get("$ref")
        is_local = isinstance(pointer, str) and pointer.startswith("#/")
        if is_local and pointed_to(part["$ref"], schema) is None:
            raise _UnusableTool(
                f"its inputSchema refers to {pointer!r:.80}, which it does not hold"
            )
    return schema


def _drop_blanks(schema: dict[str, Any]) -> None:
    """Remove each keyword that is invalid and says nothing.

    Go writes an empty collection as null, and PHP writes an empty object as [].
    """
    faults = list(_DRAFT_7.iter_errors(schema))
    for fault in faults:
        faults += fault.context
        if fault.instance in (None, []):
            *way, keyword = fault.absolute_path
            holder = functools.reduce(operator.getitem, way, schema)
            if isinstance(holder, dict):
                holder.pop(keyword, None)
