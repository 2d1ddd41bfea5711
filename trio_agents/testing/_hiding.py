"""Keeping keys out of a recording. No request has one, but a reply or a tool may quote one."""

from __future__ import annotations

import base64
import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any

from trio_agents._convert.jsonable import jsonable
from trio_agents._secrets import blank, secrets_in
from trio_agents._values.callbacks import call
from trio_agents.models import Model
from trio_agents.models._shared.base import HTTPModel, Innards


def secrets_of(model: object) -> list[str]:
    """The keys that a model or a CLI has, and so could quote."""
    client = getattr(model, "http_client", None)
    mappings = [getattr(model, "env", None) or {}]
    given = {"base_url": getattr(model, "base_url", None)}
    if isinstance(model, HTTPModel):
        mappings.append(Innards(model).headers)
        given["api_key"] = Innards(model).api_key
    return secrets_in(os.environ, given, *mappings, getattr(client, "headers", {}))


def telling_its_keys(model: Model, tell: Callable[[list[str]], None]) -> Model:
    """``model``, or a copy whose ``api_key`` function also gives ``tell`` each key.

    To call the function ourselves would not do, since each call may give another.
    """
    if not (isinstance(model, HTTPModel) and callable(function := Innards(model).api_key)):
        return model

    async def ask() -> Any:
        key = await call(function)
        tell(secrets_in({"api_key": key}))
        return key

    return Innards(model).with_key(ask)


def hidden(data: Any, secrets: Sequence[str]) -> Any:
    def hide(value: Any) -> object:
        match value:
            case str():
                return blank(value, secrets)
            case {"$": "bytes", "value": str(text)}:  # such as a failed CLI's output
                content = os.fsdecode(base64.b64decode(text))
                return {"$": "bytes", "value": os.fsencode(blank(content, secrets))}
        return value

    return jsonable(data, prepare=hide) if secrets else data


def hidden_in_stream(streamed: list[Any], secrets: Sequence[str]) -> list[Any]:
    """A key that was streamed is cut up among the pieces, so those have to be joined."""
    pieces: list[Any] = []
    for _, neighbours in itertools.groupby(hidden(streamed, secrets), _without_text):
        run = list(neighbours)
        text = "".join(map(_text_of, run))
        if hidden(text, secrets) != text:
            run = [_with_text(run[0], hidden(text, secrets))]
        pieces += run
    return pieces


def _text_of(piece: Any) -> str:
    if isinstance(piece, str):
        return piece
    return str(piece.get("text", piece.get("fragment", "")))


def _with_text(piece: Any, text: str) -> object:
    if isinstance(piece, str):
        return text
    return piece | dict.fromkeys(piece.keys() & {"text", "fragment"}, text)


def _without_text(piece: Any) -> object:
    return _with_text(piece, "")
