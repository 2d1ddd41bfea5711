"""The events of one turn of a chat, as text that scrolls and is safe for a terminal."""

from __future__ import annotations

import json

import attrs

from trio_agents._extras import needs_extra
from trio_agents._format import events
from trio_agents.display._text import safe

with needs_extra("display"):
    from rich.console import Console

Path = tuple[str, ...]

_LONGEST_NOTE = 200


@attrs.define
class _Utterance:
    """A reply that is arriving."""

    agent: str
    unwritten: list[tuple[str, bool]] = attrs.Factory(list)
    """Each piece, and whether it is reasoning."""
    is_over: bool = False


@attrs.define
class Transcript:
    """Streams one reply at a time. Those of agents that run beside it wait, and follow it whole."""

    _console: Console
    _queue: list[_Utterance] = attrs.Factory(list)
    _arriving: dict[Path, _Utterance] = attrs.Factory(dict)
    _open_line: tuple[int, bool] | None = None
    """Whose words the cursor stands after, and whether they are reasoning."""
    _last_said: list[str] = attrs.Factory(list)

    def update(self, event: events.Event) -> None:
        match event:
            case events.Token() | events.Reasoning():
                if event.path not in self._arriving:
                    self._arriving[event.path] = _Utterance(event.agent)
                    self._queue.append(self._arriving[event.path])
                piece = event.text, isinstance(event, events.Reasoning)
                self._arriving[event.path].unwritten.append(piece)
                self._flush()
            case events.RequestStarted() | events.RequestFinished() | events.StageFinished():
                self._end(event.path)
            case events.ToolStarted():
                self._end(event.path)
                self.note(_cut(f"→ {call_text(event.name, event.arguments)}"))
            case events.ToolFinished():
                outcome = "failed" if event.is_error else "gave"
                self.note(_cut(f"← {event.name} {outcome}: {event.result}"))
            case events.Retrying():
                self.note(_cut(f"Retrying in {event.delay:.1f}s: {event.cause}"))
            case events.OutputRejected():
                self.note(_cut(f"That answer was turned down: {event.reason}"))
            case events.Progress():
                self.note(_cut(str(event.value)))
            case events.Completed():
                # An answer that was not the last thing streamed, such as a function's.
                if event.output is not None and event.output != "".join(self._last_said):
                    self.close()
                    self._console.out(safe(str(event.output), keep="\n\t"), highlight=False)

    def note(self, text: str, style: str = "dim") -> None:
        """Write a line of our own."""
        self._end_line()
        self._console.out(safe(text), style=style, highlight=False)

    def close(self) -> None:
        """Write whatever is still waiting."""
        for path in list(self._arriving):
            self._end(path)

    def _end(self, path: Path) -> None:
        if path in self._arriving:
            self._arriving.pop(path).is_over = True
            self._flush()

    def _flush(self) -> None:
        while self._queue:
            speech = self._queue[0]
            for text, is_reasoning in speech.unwritten:
                self._say(speech, text, is_reasoning)
            speech.unwritten.clear()
            if not speech.is_over:
                return
            self._end_line()
            del self._queue[0]

    def _say(self, speech: _Utterance, text: str, is_reasoning: bool) -> None:
        if self._open_line != (id(speech), is_reasoning):
            self._end_line()
            label = f"{speech.agent} (thinking): " if is_reasoning else f"{speech.agent}: "
            self._console.out(safe(label), style="bold", end="", highlight=False)
            self._open_line = id(speech), is_reasoning
            self._last_said.clear()
        if not is_reasoning:
            self._last_said.append(text)
        style = "dim italic" if is_reasoning else None
        text = safe(text.replace("\r\n", "\n"), keep="\n\t")
        self._console.out(text, style=style, end="", highlight=False)

    def _end_line(self) -> None:
        if self._open_line is not None:
            self._console.out()
            self._open_line = None


def call_text(name: str, arguments: dict[str, object]) -> str:
    pairs = (f"{k}={json.dumps(v, ensure_ascii=False, default=repr)}" for k, v in arguments.items())
    return f"{name}({', '.join(pairs)})"


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST_NOTE else f"{text[:_LONGEST_NOTE]}…"
