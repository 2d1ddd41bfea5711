"""Telling from a failed request whether the address, the key or the model is wrong. No I/O."""

from __future__ import annotations

import re
from typing import Literal

from trio_agents._data.errors import ProviderError
from trio_agents.models._shared.failures import ADVICE, NOT_THE_API, is_bad_key

_NO_SUCH_MODEL = (
    r"(?i)model.{0,200}(not (be )?found|not[ _]exist|not_found|not a valid|not supported|unknown)"
    r"|(invalid|unknown|no such|unsupported|not a valid|not_found_error\):)[ _]model"
    r"|DeploymentNotFound|do(es)? not have access to (the )?model"
)


def culprit(error: ProviderError) -> Literal["address", "key", "model"] | None:
    """What is at fault, or ``None`` for something else, such as an outage."""
    said = _without_advice(error)
    if is_bad_key(error):
        return "key"
    if error.status is None or (NOT_THE_API in said and not error.retryable):
        return "address"
    if error.status in (400, 403, 404, 422) and re.search(_NO_SUCH_MODEL, said):
        return "model"
    if error.status == 403:
        return "key"
    if error.status in (404, 405) or error.status < 400:
        return "address"
    return None


def name_culprit(error: ProviderError, name: str, address: str) -> None:
    """Put what is wrong at the front of the error's message."""
    match culprit(error):
        case "address":
            verdict = f"The address is wrong, or its server is down: {address}."
        case "key":
            verdict = "The key is wrong."
        case "model":
            verdict = f"The model {name!r} is unknown there, or closed to this account."
        case None:
            return
    error.args = (f"{verdict} {_without_advice(error)}",)


def _without_advice(error: ProviderError) -> str:
    """The usual advice lists several things to check."""
    return str(error).removesuffix(ADVICE.get(error.status or 0, "")).rstrip()
