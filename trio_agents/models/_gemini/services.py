"""Gemini's Files and Batch APIs, and its caches, which are paid for by the hour."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import urlencode

import attrs
import trio

from trio_agents._convert import jsontext
from trio_agents._http.server import RequestOptions, Response
from trio_agents._values.continuation import Continuation
from trio_agents._values.errors import ProviderError
from trio_agents._values.files import File
from trio_agents._values.messages import SystemMessage, UserMessage
from trio_agents._values.requests import Request
from trio_agents.models._gemini.request import CACHED, Gemini
from trio_agents.models._shared import encoding, failures, schemas, services
from trio_agents.models._shared.services import Account, Content, JobState, Outcome, Put, Remote
from trio_agents.models._shared.shapes import JSON, present, without

_CACHES = "cachedContents/"
_JOBS = "batches/"
_FIRST_WAIT = 0.1
_LONGEST_WAIT = 5.0
_SAME_IN_OPENAPI = ("description", "required", "minimum", "maximum", "minItems", "maxItems")
_MAX_VALUES = 10_000_000
_MAX_SCHEMAS = 2000
_ENDINGS: dict[str, services.Phase] = {
    "SUCCEEDED": "completed",
    "FAILED": "failed",
    "EXPIRED": "expired",
    "CANCELLED": "cancelled",
}
# A request's error has one of gRPC's codes, where a call's would have an HTTP status.
_HTTP_STATUS = {1: 499, 2: 500, 3: 400, 4: 504, 5: 404, 7: 403, 8: 429, 9: 400, 10: 409}
_HTTP_STATUS |= {11: 400, 12: 501, 13: 500, 14: 503, 15: 500, 16: 401}


class GeminiAccount(Account):
    UPLOAD_BYTES = 2 * 2**30
    UPLOAD_SECONDS = (2 * services.DAY, 2 * services.DAY)
    # Gemini states no count. But the replies come in one JSON document, which has each twice.
    MAX_REQUESTS = 5_000
    MAX_BYTES = 19_900_000  # 20 MB, less what goes around and between the requests
    MISSING = (403, 404)  # it does not tell what is gone from what is someone else's

    model: Gemini

    def path_of(self, id: str) -> str:
        return _path(id, _CACHES if id.startswith(_CACHES) else "files/")

    def path_of_job(self, id: str) -> str:
        return _path(id, _JOBS)

    async def upload(self, content: Content, tag: str, lifetime: int) -> Remote:
        async def read_address(response: Response) -> str:
            await response.read()
            return response.headers["x-goog-upload-url"]

        headers = {
            "x-goog-upload-protocol": "resumable",
            "x-goog-upload-command": "start",
            "x-goog-upload-header-content-length": str(content.size),
            "x-goog-upload-header-content-type": content.media_type,
        }
        file = {"name": f"files/{tag}", "displayName": services.tagged_name(content, tag)}
        start = RequestOptions(headers=headers, json={"file": file})
        address = await self.exchange("POST", "/upload/v1beta/files", start, read_address)
        headers = {"x-goog-upload-offset": "0", "x-goog-upload-command": "upload, finalize"}
        return _file((await self.create(address, content, **headers))["file"])

    async def ready(self, remote: Remote) -> Remote:
        wait = _FIRST_WAIT
        while remote.reference is None:
            await trio.sleep(wait)
            file = await self.call("GET", self.path_of(remote.id))
            if file.get("state") == "FAILED":
                reason = (file.get("error") or {}).get("message", "it gave no reason")
                raise ProviderError(f"Gemini could not process the upload: {reason!s:.2000}")
            remote = _file(file)
            wait = min(2 * wait, _LONGEST_WAIT)
        return remote

    async def find_upload(self, tag: str) -> Remote | None:
        file = await self.unless_missing("GET", self.path_of(f"files/{tag}"))
        return None if file is None else _file(file)

    def cache_body(self, request: Request, files: list[File]) -> JSON:
        """What a cache must hold to stand for ``files`` ahead of ``request``."""
        system = [m for m in request.continuation.messages if isinstance(m, SystemMessage)]
        opening = Continuation([*system, UserMessage(files)])
        body = self.model._whole_body(attrs.evolve(request, continuation=opening, rewrite=None))
        kept = {key: value for key, value in body.items() if key in ("contents", *CACHED)}
        return {"model": self.model._resource} | kept

    async def cache(self, body: JSON, tag: str, lifetime: int) -> Remote:
        body = body | {"ttl": f"{lifetime}s", "displayName": tag}
        cache = await self.create("/v1beta/cachedContents", body)
        return Remote(services.checked_id(cache["name"], _CACHES))

    async def find_cache(self, tag: str) -> Remote | None:
        id = await self._find(_CACHES, tag)
        return None if id is None else Remote(id)

    def body(self, request: Request) -> bytes:
        # A job takes `responseJsonSchema` without a word, and then fills the fields with nonsense.
        body = self.model._whole_body(request)
        config = body.get("generationConfig", {})
        if schema := config.pop("responseJsonSchema", None):
            try:
                config["responseSchema"] = _in_openapi(schema, schema, iter(range(_MAX_SCHEMAS)))
            except (LookupError, TypeError, AttributeError, RecursionError):
                # Not among the instructions, which a cache may hold in the request's place.
                body["contents"][0]["parts"].insert(0, {"text": schemas.in_words("", schema)})
        return encoding.dumps(body)

    def line(self, number: int, body: bytes) -> bytes:
        return b'{"metadata":{"custom_id":"%d"},"request":%b}' % (number, body)

    async def create_job(self, lines: Sequence[bytes], file: str | None, tag: str) -> str:
        target = self.path.rpartition(":")[0] + ":batchGenerateContent"
        before = b'{"batch":{"displayName":"%b","inputConfig":{"requests":{"requests":'
        job = await self.create(target, services.json_array(before % tag.encode(), lines, b"}}}}"))
        return services.checked_id(job["name"], _JOBS)

    async def find_job(self, tag: str) -> str | None:
        return await self._find(_JOBS, tag)

    async def poll(self, id: str) -> JobState:
        job = await self._get_large(self.path_of_job(id))
        state = job["metadata"].get("state", "").rpartition("_")[2]
        reason = (job.get("error") or {}).get("message", "")
        output = job.get("response") or job["metadata"].get("output") or {}
        return JobState(_ENDINGS.get(state, "running"), str(reason), output)

    async def results(self, id: str, state: JobState, put: Put) -> None:
        def read(result: JSON) -> None:
            put(result["metadata"]["custom_id"], _outcome(result))

        for result in state.data.get("inlinedResponses", {}).get("inlinedResponses", []):
            read(result)
        if "responsesFile" in state.data:
            file = _path(state.data["responsesFile"], "files/")
            await self.each_line(f"/download{file}:download?alt=media", read)

    async def cancel(self, id: str) -> None:
        await self.call("POST", f"{self.path_of_job(id)}:cancel", {})

    async def _find(self, prefix: str, tag: str) -> str | None:
        path = f"/v1beta/{prefix.rstrip('/')}"
        item = await self.search(path, lambda it: it.get("metadata", it).get("displayName") == tag)
        return None if item is None else services.checked_id(item["name"], prefix)

    async def page(self, path: str, cursor: JSON) -> tuple[list[JSON], JSON]:
        page = await self._get_large(f"{path}?{urlencode({'pageSize': 100} | cursor)}")
        items = page.get("cachedContents") or page.get("operations", [])
        return items, present(pageToken=page.get("nextPageToken") or None)

    async def _get_large(self, path: str) -> Any:
        """One JSON document, which may have the results of whole jobs, and so of many replies."""

        async def read(response: Response) -> Any:
            return jsontext.loads(await response.read(), self.model.limits.json_depth, _MAX_VALUES)

        return await self.exchange("GET", path, RequestOptions(), read)


def _path(id: str, prefix: str) -> str:
    return f"/v1beta/{services.checked_id(id, prefix)}"


def _file(file: JSON) -> Remote:
    id = services.checked_id(file["name"], "files/")
    if file.get("state") in ("PROCESSING", "FAILED"):
        return Remote(id)
    return Remote(id, file["uri"])


def _outcome(result: JSON) -> Outcome:
    if "error" in result:
        return failures.from_body(result, _HTTP_STATUS.get(result["error"].get("code")))
    response: JSON = result["response"]
    return response


def _in_openapi(schema: JSON, root: JSON, room: Iterator[int]) -> JSON:
    """``schema`` in the older dialect. Raises `LookupError` for what that cannot say.

    It has no references, so they are written out, for as long as there is ``room``. A bound that
    it lacks is left out, since the answer is checked against the whole schema anyway.
    """
    if next(room, None) is None or schema.keys() & {"prefixItems", "oneOf", "allOf"}:
        raise LookupError
    if "$ref" in schema:
        target = root["$defs"][schema["$ref"].removeprefix("#/$defs/")]
        return _in_openapi(target | without(schema, "$ref"), root, room)
    result = {key: schema[key] for key in _SAME_IN_OPENAPI if key in schema}
    if isinstance(schema.get("type"), list):
        schema = {"anyOf": [schema | {"type": kind} for kind in schema["type"]]}
    if "anyOf" in schema:
        others = [each for each in schema["anyOf"] if each.get("type") != "null"]
        options = [_in_openapi(each, root, room) for each in others]
        result |= {"anyOf": options} if options[1:] else options[0]
        return result | ({"nullable": True} if len(others) < len(schema["anyOf"]) else {})
    if values := [schema["const"]] if "const" in schema else schema.get("enum"):
        if not all(isinstance(value, str) for value in values):
            raise LookupError
        return result | {"type": "STRING", "enum": values}
    if schema["type"] == "array":
        result["items"] = _in_openapi(schema["items"], root, room)
    elif schema["type"] == "object":
        if not schema["properties"] or schema.get("additionalProperties"):
            raise LookupError
        fields = {
            name: _in_openapi(each, root, room) for name, each in schema["properties"].items()
        }
        result |= {"properties": fields, "propertyOrdering": list(fields)}
    elif "format" in schema:  # such as a date's, of which the model would otherwise not know
        result["description"] = f"{result.get('description', '')} ({schema['format']})".lstrip()
    return result | {"type": schema["type"].upper()}
