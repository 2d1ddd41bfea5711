"""Anthropic's Files and Message Batches APIs, and its prompt cache."""

from __future__ import annotations

from collections.abc import Sequence
from urllib.parse import urlencode

from trio_agents.models._shared import failures, services
from trio_agents.models._shared.services import (
    DAY,
    HOUR,
    Account,
    Content,
    JobState,
    Outcome,
    Put,
    Remote,
    checked_id,
)
from trio_agents.models._shared.shapes import JSON

_JOBS = "/v1/messages/batches"
_SHORT_TTL = 300


class AnthropicAccount(Account):
    UPLOAD_BYTES = 500 * 2**20
    UPLOAD_SECONDS = (HOUR, 90 * DAY)
    MAX_REQUESTS = 100_000
    MAX_BYTES = 255_000_000  # 256 MB, less the commas between the requests

    def path_of(self, id: str) -> str:
        return f"/v1/files/{checked_id(id)}"

    async def upload(self, content: Content, tag: str, lifetime: int) -> Remote:
        form = services.form(content, tag, {"expires_in_seconds": lifetime})
        return Remote(checked_id((await self.create("/v1/files", form))["id"]))

    async def find_upload(self, tag: str) -> Remote | None:
        cursor: dict[str, str] = {}
        for _ in range(services.MAX_PAGES):
            query = urlencode({"limit": "100"} | cursor)
            page = await self.call("GET", f"/v1/files?{query}")
            for file in page["data"]:
                if tag in file["filename"]:
                    return Remote(checked_id(file["id"]))
            # The way to the next page differs between versions of the API.
            if page.get("next_page"):
                cursor = {"page": page["next_page"]}
            elif page.get("has_more"):
                cursor = {"after_id": page["last_id"]}
            else:
                break
        return None

    def line(self, number: int, body: bytes) -> bytes:
        return b'{"custom_id":"%d","params":%b}' % (number, body)

    async def create_job(self, lines: Sequence[bytes], file: str | None, tag: str) -> str:
        job = await self.create(_JOBS, services.json_array(b'{"requests":', lines, b"}"))
        return checked_id(job["id"])

    async def poll(self, id: str) -> JobState:
        job = await self.call("GET", f"{_JOBS}/{checked_id(id)}")
        if job["processing_status"] != "ended":
            return JobState("running")
        if job.get("cancel_initiated_at"):
            return JobState("cancelled")
        if (job.get("request_counts") or {}).get("expired"):
            return JobState("expired")
        return JobState("completed")

    async def results(self, id: str, state: JobState, put: Put) -> None:
        # Not the job's own `results_url`, which would take the key past a gateway.
        path = f"{_JOBS}/{checked_id(id)}/results"
        await self.each_line(path, lambda line: put(line["custom_id"], _outcome(line["result"])))

    async def cancel(self, id: str) -> None:
        await self.call("POST", f"{_JOBS}/{checked_id(id)}/cancel")

    async def discard(self, id: str, state: JobState) -> None:
        await self.unless_missing("DELETE", f"{_JOBS}/{checked_id(id)}")


def _outcome(result: JSON) -> Outcome:
    match result["type"]:
        case "succeeded":
            message: JSON = result["message"]
            return message
        case "expired":
            return services.not_run("expired")
        case "canceled":
            return services.not_run("cancelled")
    error = failures.from_body(result["error"])
    error.request_id = result["error"].get("request_id")
    return error


def mark(body: JSON, files: int, key: str, ttl: float) -> JSON:
    """Ask that ``body`` be cached as far as its first ``files`` blocks."""
    control = {"type": "ephemeral", "ttl": "1h" if ttl > _SHORT_TTL else "5m"}
    # A long-lived breakpoint may not follow a short one, so `Settings(cache=True)` has its way.
    control = body.get("cache_control", control)
    # The question shares a turn with the files. A breakpoint after it would never be hit.
    body["messages"][0]["content"][files - 1]["cache_control"] = control
    return body
