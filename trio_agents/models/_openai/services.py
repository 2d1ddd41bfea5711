"""OpenAI's Files and Batch APIs, and its prompt cache, for both of its protocols.

A job reads its requests from an uploaded file, and writes up to two more: replies and errors.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import get_args

from trio_agents.models._openai.base import BREAKPOINT
from trio_agents.models._shared import failures, services
from trio_agents.models._shared.families import FILE_BYTES, family_of
from trio_agents.models._shared.services import Account, Content, JobState, Outcome, Put, Remote
from trio_agents.models._shared.shapes import JSON

_TAG = "trio_agents"
_RESULTS_LIFETIME = 30 * services.DAY  # the longest, since a paused run may come back late
_NOT_RUN: dict[str, services.Phase] = {"batch_expired": "expired", "batch_cancelled": "cancelled"}


class OpenAIAccount(Account):
    FILES = "/files"
    JOBS = "/batches"
    UPLOAD_BYTES = FILE_BYTES  # it would store 512 MiB, which no model could then read
    UPLOAD_SECONDS = (services.HOUR, 30 * services.DAY)
    MAX_REQUESTS = 50_000
    MAX_BYTES = 200_000_000

    async def upload(self, content: Content, tag: str, lifetime: int) -> Remote:
        fields = {
            "purpose": "batch" if content.is_job else "user_data",
            "expires_after[anchor]": "created_at",
            "expires_after[seconds]": lifetime,
        }
        file = await self.create(self.FILES, services.form(content, tag, fields))
        return Remote(services.checked_id(file["id"]))

    def line(self, number: int, body: bytes) -> bytes:
        form = b'{"custom_id":"%d","method":"POST","url":"/v1%b","body":%b}\n'
        return form % (number, self.path.encode(), body)

    def input_file(self, lines: Sequence[bytes]) -> Content:
        return Content("requests.jsonl", "application/jsonl", lines, is_job=True)

    async def create_job(self, lines: Sequence[bytes], file: str | None, tag: str) -> str:
        job = {
            "input_file_id": file,
            "endpoint": f"/v1{self.path}",
            "completion_window": "24h",
            "metadata": {_TAG: tag},
            "output_expires_after": {"anchor": "created_at", "seconds": _RESULTS_LIFETIME},
        }
        return services.checked_id((await self.create(self.JOBS, job))["id"])

    async def find_job(self, tag: str) -> str | None:
        job = await self.search(self.JOBS, lambda job: (job.get("metadata") or {}).get(_TAG) == tag)
        return None if job is None else services.checked_id(job["id"])

    async def poll(self, id: str) -> JobState:
        job = await self.call("GET", self.path_of_job(id))
        errors = (job.get("errors") or {}).get("data") or []
        reason = " ".join(str(error.get("message")) for error in errors[:3])
        cap = None
        if any(error.get("code") == "token_limit_exceeded" for error in errors):
            stated = re.search(r"Limit: (\d[\d,]{0,20})", reason)
            cap = float(stated[1].replace(",", "")) if stated else math.inf
        has_ended = job["status"] in get_args(services.Phase)
        return JobState(job["status"] if has_ended else "running", reason, job, cap)

    async def results(self, id: str, state: JobState, put: Put) -> None:
        for file in _result_files(state):
            path = f"{self.path_of(file)}/content"
            await self.each_line(path, lambda line: put(line["custom_id"], _outcome(line)))

    async def discard(self, id: str, state: JobState) -> None:
        for file in _result_files(state):
            await self.delete(file)


def _outcome(result: JSON) -> Outcome:
    response = result.get("response")
    if not response:
        code = result["error"].get("code")
        if code in _NOT_RUN:
            return services.not_run(_NOT_RUN[code])
        return failures.from_body(result)
    body: JSON = response["body"]
    if response["status_code"] < 300:
        return body
    error = failures.from_body(body, response["status_code"])
    error.request_id = failures.plain_id([response.get("request_id")])
    return error


def _result_files(state: JobState) -> list[str]:
    return [state.data[key] for key in ("output_file_id", "error_file_id") if state.data.get(key)]


def mark(body: JSON, files: int, key: str, ttl: float) -> JSON:
    """Ask that ``body`` be cached as far as its first ``files`` parts."""
    body = {"prompt_cache_key": key} | body  # requests with one key go to one machine
    if not family_of(body["model"]).breakpoints:
        return body
    is_chat = "messages" in body
    messages = body["messages" if is_chat else "input"]
    first = next(message for message in messages if message.get("role") == "user")
    if isinstance(first["content"], str):
        first["content"] = [{"type": "text" if is_chat else "input_text", "text": first["content"]}]
    # In Chat Completions the question shares a message with the files.
    first["content"][files - 1] |= BREAKPOINT
    return body
