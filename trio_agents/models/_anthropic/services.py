"""Anthropic's Files and Message Batches APIs, and its prompt cache."""

from __future__ import annotations

from collections.abc import Sequence

from trio_agents.models._shared import failures, services
from trio_agents.models._shared.services import Account, Content, JobState, Outcome, Put, Remote
from trio_agents.models._shared.shapes import JSON

_SHORT_TTL = 300


class AnthropicAccount(Account):
    FILES = "/v1/files"
    JOBS = "/v1/messages/batches"
    AFTER = "after_id"
    UPLOAD_BYTES = 500 * 2**20
    UPLOAD_SECONDS = (services.HOUR, 90 * services.DAY)
    MAX_REQUESTS = 100_000
    MAX_BYTES = 255_000_000  # 256 MB, less the commas between the requests

    async def upload(self, content: Content, tag: str, lifetime: int) -> Remote:
        form = services.form(content, tag, {"expires_in_seconds": lifetime})
        return Remote(services.checked_id((await self.create(self.FILES, form))["id"]))

    def line(self, number: int, body: bytes) -> bytes:
        return b'{"custom_id":"%d","params":%b}' % (number, body)

    async def create_job(self, lines: Sequence[bytes], file: str | None, tag: str) -> str:
        job = await self.create(self.JOBS, services.json_array(b'{"requests":', lines, b"}"))
        return services.checked_id(job["id"])

    async def poll(self, id: str) -> JobState:
        job = await self.call("GET", self.path_of_job(id))
        if job["processing_status"] != "ended":
            return JobState("running")
        if job.get("cancel_initiated_at"):
            return JobState("cancelled")
        if (job.get("request_counts") or {}).get("expired"):
            return JobState("expired")
        return JobState("completed")

    async def results(self, id: str, state: JobState, put: Put) -> None:
        # Not the job's own `results_url`, which would take the key past a gateway.
        path = f"{self.path_of_job(id)}/results"
        await self.each_line(path, lambda line: put(line["custom_id"], _outcome(line["result"])))


def _outcome(result: JSON) -> Outcome:
    match result["type"]:
        case "succeeded":
            message: JSON = result["message"]
            return message
        case "expired":
            return services.not_run("expired")
        case "canceled":
            return services.not_run("cancelled")
    return failures.from_body(result["error"])


def mark(body: JSON, files: int, key: str, ttl: float) -> JSON:
    """Ask that ``body`` be cached as far as its first ``files`` blocks."""
    control = {"type": "ephemeral", "ttl": "1h" if ttl > _SHORT_TTL else "5m"}
    # A long-lived breakpoint may not follow a short one, so `Settings(cache=True)` has its way.
    control = body.get("cache_control", control)
    # The question shares a turn with the files. A breakpoint after it would never be hit.
    body["messages"][0]["content"][files - 1]["cache_control"] = control
    return body
