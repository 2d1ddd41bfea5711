"""What a remote agent has said in one turn, built up from its updates. There is no I/O here.

An agent answers with a lone message, or with a task. A task's answer is in its artifacts, which
may come in pieces or be replaced. If it has none, the answer is its last message.
"""

from __future__ import annotations

from collections.abc import Iterator

import attrs
import msgspec

from trio_agents import Progress
from trio_agents._convert import jsontext
from trio_agents._values.messages import Opaque, Text
from trio_agents._values.requests import EventDelta, TextDelta
from trio_agents.a2a import _wire as wire
from trio_agents.a2a._parts import DATA, file_as_sent, has_data, has_file, size_of, text_of
from trio_agents.a2a._wire import Part, State

_BETWEEN_ARTIFACTS = "\n\n"

Report = TextDelta | EventDelta


@attrs.define
class Outcome:
    task: str | None = None
    context: str | None = None
    status: wire.Status = attrs.Factory(wire.Status)
    size: int = 0
    """Of the artifacts."""
    _last_message: wire.Message | None = None
    _artifacts: dict[str, list[Part]] = attrs.Factory(dict)
    _streaming: str | None = None
    """The artifact that the last token came from."""

    @property
    def state(self) -> State:
        return self.status.state

    def take(self, update: wire.Update) -> list[Report]:
        """Apply ``update``, and return what the reader should see of it."""
        if update.task is not None:
            return self._take_task(update.task)
        if update.status_update is not None:
            self._identify(update.status_update.task_id, update.status_update.context_id)
            return self._take_status(update.status_update.status)
        if update.artifact_update is not None:
            piece = update.artifact_update
            self._identify(piece.task_id, piece.context_id)
            return self._take_artifact(piece.artifact, append=bool(piece.append))
        if update.message is None:
            raise ValueError("a result has no task, message, statusUpdate or artifactUpdate")
        self.context = self.context or update.message.context_id
        state = State.COMPLETED if self.task is None else self.state
        return self._take_status(wire.Status(state, update.message))

    def closing_tokens(self) -> list[Report]:
        """The answer's text, if it is in a message, and so has not been streamed."""
        message = self._answering_message()
        if message is None or not (text := text_of(message.parts)):
            return []
        return [TextDelta(text if self._streaming is None else _BETWEEN_ARTIFACTS + text)]

    def answer(self) -> list[Text | Opaque]:
        """The parts of our reply. A file is `Opaque`. Raises `ValueError` for a damaged one."""
        message = self._answering_message()
        if message is not None:
            pieces = list(_pieces([message.parts], "\n"))
        else:
            pieces = list(_pieces(list(self._artifacts.values()), ""))
        is_pause = message is not None and (message.metadata or {}).get(wire.PAUSED)
        if self.state is State.AUTH_REQUIRED or (self.state is State.INPUT_REQUIRED and is_pause):
            pieces.append(Opaque({"blocked": self.state.value}))
        return pieces

    def _answering_message(self) -> wire.Message | None:
        if self.state in wire.WAITING and self.status.message is not None:
            return self.status.message
        return None if self._artifacts else self._last_message

    def _identify(self, task: str, context: str | None) -> None:
        if self.task not in (None, task):
            raise ValueError("its updates are about two tasks")
        self.task = task
        self.context = context or self.context

    def _take_task(self, task: wire.Task) -> list[Report]:
        self._identify(task.id, task.context_id)
        reports = []
        for position, artifact in enumerate(task.artifacts or []):
            artifact.artifact_id = artifact.artifact_id or str(position)
            reports += self._take_artifact(artifact, append=False)
        if task.history and task.history[-1].role == "ROLE_AGENT":
            self._last_message = task.history[-1]
        return reports + self._take_status(task.status)

    def _take_status(self, status: wire.Status) -> list[Report]:
        message = status.message
        if message is not None and message.role == "ROLE_USER":
            message = None
        is_news = message is not None and message != self.status.message
        self.status = wire.Status(status.state, message, status.timestamp)
        self._last_message = message or self._last_message
        if message is None or not is_news or status.state in wire.SETTLED:
            return []
        values = [part.data if has_data(part) else part.text for part in message.parts]
        return [EventDelta(Progress, (value,)) for value in values if value is not None]

    def _take_artifact(self, artifact: wire.Artifact, *, append: bool) -> list[Report]:
        if not artifact.parts:
            return []
        parts = self._artifacts.setdefault(artifact.artifact_id, [])
        text = text_of(artifact.parts, "")
        goes_on = self._streaming == artifact.artifact_id
        if not append:
            shown = text_of(parts, "")
            goes_on = goes_on and text.startswith(shown)
            text = text.removeprefix(shown)
            self.size -= size_of(parts)
            parts.clear()
        parts += artifact.parts
        self.size += size_of(artifact.parts)
        if not text:
            return []
        if self._streaming is not None and not goes_on:
            text = _BETWEEN_ARTIFACTS + text
        self._streaming = artifact.artifact_id
        return [TextDelta(text)]


def _pieces(groups: list[list[Part]], separator: str) -> Iterator[Text | Opaque]:
    """Each group's parts, with text that stands together made one."""
    words: list[str] = []
    for group in groups:
        gap = _BETWEEN_ARTIFACTS
        for part in group:
            if part.text is not None:
                words += [gap, part.text] if words else [part.text]
                gap = separator
                continue
            if any(words):
                yield Text("".join(words))
            words = []
            if has_file(part):
                file_as_sent(part)  # so that a damaged one never enters the conversation
                yield Opaque({"file": msgspec.to_builtins(part)})
            elif has_data(part):
                yield Text(jsontext.dumps(part.data).decode(), native=DATA)
    if any(words):
        yield Text("".join(words))
