"""Sorting what servers say went wrong into the library's errors. No I/O."""

from __future__ import annotations

import contextlib
import datetime
import email.utils
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from trio_agents._convert import jsontext
from trio_agents._secrets import blank
from trio_agents._values.errors import ContextOverflow, IncompleteResponse, ProviderError, Refusal
from trio_agents._values.requests import CaughtCall

# What an error's code or type means, as the HTTP status that it would have come with.
_MEANS_STATUS = {
    429: "rate_limit_(error|exceeded)|resource_exhausted|too_many_requests",
    500: "(api|server|internal|internal_server)_error|internal",
    503: "server_is_overloaded|service_unavailable(_error)?|slow_down|unavailable",
    504: "deadline_exceeded|timeout_error",
    529: "overloaded_error",
}
_OUT_OF_CREDIT = {"insufficient_quota", "billing_error", "billing_hard_limit_reached"}
_REFUSED = "(bio|cyber)_policy|content_filter|((image_)?content|misalignment)_policy_violation"
_FLAGGED = [r"flagged (as|for|by)", "content filtering policy"]
# Few providers have a code for this, so it is known by each one's wording.
_OVERFLOW = [
    r"context[_ ]?(length|window|limit)[_ ]?exceeded",  # OpenAI, LiteLLM
    r"exceed_context_size|context size has been exceeded",  # llama.cpp
    r"(prompt|input)([ _]is)?[ _]too[ _]long",  # Anthropic, Bedrock, Ollama
    r"max(imum)? (allowed )?(context|prompt|input|model|sequence) (length|limit|size)",  # vLLM, xAI
    r"(exceed(s|ed)?|(long|great|larg)er than) (\S+ ){0,3}context (window|size|length|limit)",
    r"context (window|length) (exceeds limit|(was )?exceeded|is only)",  # MiniMax, vLLM
    r"input token count .{0,40}exceeds|input token count is \d+ but",  # Gemini, Vertex
    r"reduce the length of the (messages|input)",  # Groq, Cerebras
    r"exceeded model token limit",  # Kimi
    r"context length of only|when context (the )?overflows",  # LM Studio
    r"range of input length should be",  # Qwen
    r"(prompt|input) (length )?(\(.{0,20}\) )?exceeds (the )?max\w* (allowed )?length",  # Z.ai
    r"(prompt|input) token(s| count of \d+) exceeds? the (configured )?limit",  # Copilot, OpenAI
    r"tokens \+ `?max_new_tokens`? must be|`inputs` must have less than",  # TGI, Together
    r"too many (total )?(input |prompt )tokens|too many tokens: ",  # Bedrock, Cohere
    r"total tokens of image and text exceed",  # Doubao
    r"tokens in request more than max tokens|prompt ?超长",  # Z.ai
    r"max_(completion_)?tokens must be at least 1, got -\d\d",  # vLLM, NVIDIA: the room left
    r"tokens_limit_reached|max size: \d+ tokens",  # GitHub Models
    r"but the configured context size is|exceeds the context \(\d",  # DS4, other local servers
    r"input (length \d+ (tokens )?)?exceeds (the )?(model limit|max\w* (\w+ ){0,2}token)",
]
_BAD_CALL = [
    r"output_parse_failed",  # Groq, for gpt-oss
    r"tool_use_failed|tool call validation failed|failed to call a function",  # Groq
    r"(error parsing|failed to (parse|generate)) (the )?tool[ _]call",  # Ollama, llama.cpp
    r"malformed[ _]function[ _]call|unexpected_tool_call",  # Gemini
    r"invalid sequence as part of ToolUse",  # Bedrock
]
_BAD_KEY = ["API key (not valid|expired)", "incorrect API key"]
_ID_HEADERS = ("x-request-id", "request-id", "x-amzn-requestid", "apim-request-id")
_ID = re.compile("[!-~]{1,200}")
ADVICE = {
    403: "Check that the key may use this model.",
    404: "Check the model's name and base_url.",
    405: "Check base_url.",
    413: "Send fewer or smaller files.",
}
_TOO_MUCH = {
    "response_bytes": "more than {:,} bytes",
    "event_bytes": "an event or a line of more than {:,} bytes",
    "json_values": "JSON of over {:,} values",
    "json_depth": "JSON more than {} levels deep",
}
NOT_THE_API = "Check base_url, and any proxy on the way."
_MAX_QUOTE = 2000
_CUT = "…"
_CONTROL = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"


def over_limit(name: str, limit: float) -> ProviderError:
    """The error for going past the one of a model's `Limits` that has this name."""
    what = _TOO_MUCH[name].format(limit)
    return ProviderError(f"The server sent {what}. If that is right, raise Limits({name}=).")


def unsent(message: str) -> ProviderError:
    """An error from our own side, for a request that is not to be counted."""
    error = ProviderError(message)
    error.was_sent = False
    return error


def from_response(status: int, headers: Mapping[str, str], body: bytes) -> ProviderError:
    """The error for a response that is not a stream of events."""
    try:
        data = jsontext.loads(body)
    except ValueError:
        data = None
    if isinstance(data, list) and data:  # Google wraps some errors in a list
        data = data[0]
    if status < 300 and not (isinstance(data, dict) and data.get("error")):
        found = _describe(body)
        return ProviderError(
            f"Expected an event stream, and got {found}. {NOT_THE_API}", status=status
        )
    if not isinstance(data, dict):
        data = {"message": f"{_describe(body)}. {NOT_THE_API}"}
    error = from_body(data, status if status >= 300 else None)
    add_request_id(error, headers)
    if (delay := _retry_after(headers)) is not None:
        error.retry_after = delay
    if headers.get("x-should-retry") in ("true", "false"):
        error.retryable = headers["x-should-retry"] == "true"
    return error


def from_body(body: dict[str, Any], status: int | None = None) -> ProviderError:
    """The error that a JSON body, or an event in a stream, reports."""
    inner = body.get("error")
    fields = inner if isinstance(inner, dict) else body
    labels = [fields.get(key) for key in ("code", "status_code", "status", "type")]
    words = [label.lower() for label in labels if isinstance(label, str)]
    lead = "The server reported an error" if status is None else f"HTTP {status}"
    if words:
        lead += f" ({excerpt(words[0], 80)})"
    message = f"{lead}: {excerpt(_message(fields), _MAX_QUOTE)}"
    if (parameter := fields.get("param")) and isinstance(parameter, str):
        message = join(message, f"The parameter is {excerpt(parameter, 200)}.")
    error = _sorted(message, words, status or _implied_status(labels))
    if type(error) is ProviderError:
        error.retry_after = _retry_info(fields.get("details"))
    if isinstance(error, CaughtCall):
        error.attempt = str(fields.get("failed_generation") or "")
    error.request_id = plain_id([body.get("request_id"), fields.get("request_id")])
    return error


def _sorted(message: str, words: list[str], status: int | None) -> ProviderError:
    said = " ".join([message, *words])
    retryable = may_pass(status) and not _OUT_OF_CREDIT.intersection(words)
    # First, since it quotes what the model wrote, which could look like any of the others.
    if _says(said, _BAD_CALL):
        return CaughtCall(message, status=status, retryable=retryable)
    if status != 429 and _says(said, _OVERFLOW):
        advice = "Shorten the conversation, or use a model with a larger context window."
        return ContextOverflow(join(message, advice), status=status)
    if any(re.fullmatch(_REFUSED, word) for word in words) or _says(message, _FLAGGED):
        return Refusal(message, status=status)
    advice = ADVICE.get(status or 0, "")
    if "input is not supported" in message:  # llama.cpp refuses a kind of file with HTTP 500
        retryable = False
    if "use /v1/responses" in message:
        advice = "The OpenAI class speaks that protocol."
    return ProviderError(join(message, advice), status=status, retryable=retryable)


def cut_short(what: str) -> IncompleteResponse:
    return IncompleteResponse(f"{what}. Try again.", retryable=True)


def gave_up(reason: object, detail: str = "", *, retryable: bool = True) -> ProviderError:
    """The error for a reply that the server ended with ``reason``, in place of finishing it."""
    if reason == "model_context_window_exceeded":
        return ContextOverflow("The reply filled the context window. Shorten the conversation.")
    message = f"The server gave up on the reply ({excerpt(str(reason), 500)})."
    message += f" {excerpt(detail, 500)}".rstrip()
    if _says(message, _BAD_CALL):
        return CaughtCall(message, retryable=retryable)
    if retryable:
        message += " Try again."
    return IncompleteResponse(message, retryable=retryable)


def add_request_id(error: ProviderError, headers: Mapping[str, str]) -> None:
    found = plain_id(headers.get(name) for name in _ID_HEADERS)
    error.request_id = found or error.request_id


def plain_id(candidates: Iterable[object]) -> str | None:
    return next((id for id in candidates if isinstance(id, str) and _ID.fullmatch(id)), None)


def excerpt(text: str, limit: int) -> str:
    """The start of what a server said. The cut is marked, so that `fit_to_show` can find it."""
    if len(text) <= limit:
        return text
    return text[:limit] + _CUT


def fit_to_show(message: str, secrets: Iterable[str]) -> str:
    """A message without the secrets that a server quoted, or codes that a terminal would obey."""
    message = blank(message, secrets, cut=_CUT)
    return re.sub(_CONTROL, lambda found: ascii(found[0])[1:-1], message)


def is_bad_key(error: ProviderError) -> bool:
    """Gemini and xAI answer a bad key with 400."""
    return error.status == 401 or (error.status == 400 and _says(str(error), _BAD_KEY))


def turns_down(error: ProviderError, wording: str) -> bool:
    """Whether the server found a request invalid, and named this in its reason."""
    is_invalid = error.status in (400, 403, 404, 410, 422) or "(invalid_request" in str(error)
    return type(error) is ProviderError and is_invalid and _says(str(error), [wording])


def turns_down_schema(error: ProviderError) -> bool:
    """Whether it was the output's schema, or that it had one at all. A tool's does not count."""
    of_a_tool = [r"\btools[.\[]\d|for (function|tool) |function_?declarations"]
    wording = r"schema|grammar|structured.?output|output_config(?!.effort)|response.?mime"
    wording += "|(response|output|text)[._]?format"
    return turns_down(error, wording) and not _says(str(error), of_a_tool)


def may_pass(status: int | None) -> bool:
    """Whether a failure with this HTTP status could be gone at another try."""
    return status is not None and (status in (408, 409, 429) or status >= 500) and status != 501


def join(message: str, advice: str) -> str:
    return f"{message.rstrip('. ')}. {advice}" if advice else message


def _message(fields: dict[str, Any]) -> str:
    message = fields.get("message") or fields.get("error") or fields.get("detail") or fields
    if not isinstance(message, str):
        message = jsontext.dumps(message).decode()
    match fields.get("metadata"):
        case {"raw": str(raw)}:  # OpenRouter's own message says only that its upstream failed
            return f"{message}: {raw}"
    return message


def _implied_status(labels: list[object]) -> int | None:
    for label in map(str, labels):
        if re.fullmatch("[45][0-9][0-9]", label):
            return int(label)
        for status, words in _MEANS_STATUS.items():
            if re.fullmatch(words, label.lower()):
                return status
    return None


def _describe(body: bytes) -> str:
    text = " ".join(body.decode(errors="replace").split())
    if not text.startswith("<"):
        return repr(excerpt(text, 300)) if text else "an empty body"
    title = re.search(r"<title>([^<]{1,200})<", text, re.IGNORECASE)
    return f"an HTML page titled {title[1].strip()!r}" if title else "an HTML page"


def _retry_after(headers: Mapping[str, str]) -> float | None:
    if (milliseconds := _seconds(headers.get("retry-after-ms", ""))) is not None:
        return milliseconds / 1000
    value = headers.get("retry-after", "")
    with contextlib.suppress(ValueError, OverflowError):
        when = email.utils.parsedate_to_datetime(value)
        when = when if when.tzinfo else when.replace(tzinfo=datetime.UTC)
        return max(0.0, (when - datetime.datetime.now(datetime.UTC)).total_seconds())
    return _seconds(value)


def _retry_info(details: object) -> float | None:
    for detail in details if isinstance(details, list) else ():
        match detail:
            case {"retryDelay": str(delay)}:
                return _seconds(delay.removesuffix("s"))
    return None


def _seconds(text: str) -> float | None:
    try:
        return value if 0 <= (value := float(text)) < math.inf else None
    except ValueError:
        return None


def _says(text: str, wordings: list[str]) -> bool:
    # Compiled at the first failure, and not on import, since that takes milliseconds.
    return re.search("|".join(wordings), text, re.IGNORECASE) is not None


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
    verdicts = {
        "address": f"The address is wrong, or its server is down: {address}.",
        "key": "The key is wrong.",
        "model": f"The model {name!r} is unknown there, or closed to this account.",
    }
    if found := culprit(error):
        error.args = (f"{verdicts[found]} {_without_advice(error)}",)


def _without_advice(error: ProviderError) -> str:
    """The usual advice lists several things to check."""
    return str(error).removesuffix(ADVICE.get(error.status or 0, "")).rstrip()
