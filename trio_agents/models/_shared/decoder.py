"""What the four decoders share. No I/O."""

from __future__ import annotations

import abc
import contextlib
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any, TypeAlias

import attrs

from trio_agents._convert import jsontext
from trio_agents._http.server import Limits
from trio_agents._values.errors import IncompleteResponse, ProviderError
from trio_agents._values.messages import (
    AssistantMessage,
    Citation,
    Opaque,
    Text,
    Thinking,
    ToolCall,
    new_call_id,
)
from trio_agents._values.requests import (
    CallDelta,
    CaughtCall,
    Delta,
    ReasoningDelta,
    Reply,
    Request,
    Stop,
    TextDelta,
)
from trio_agents._values.usage import Usage
from trio_agents.models._shared.failures import cut_short, excerpt, over_limit, plain_id
from trio_agents.models._shared.names import wire_name
from trio_agents.models._shared.shapes import JSON, WRONG_SHAPE, count, string
from trio_agents.models._shared.think_tags import ThinkTags

Part: TypeAlias = Text | Thinking | ToolCall | Opaque

_TOTALS = [f"{kind}_tokens" for kind in ("input", "output", "cached", "cache_write", "reasoning")]
_MAX_ATTEMPT = 2000  # characters of a bad call that are shown to the model again


class Pieces:
    """Text that arrives bit by bit."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._half = ""

    def add(self, text: str) -> str:
        """Take the next piece, and return what of it can be shown."""
        if self._half or not text.isascii():
            text = self._mend(self._half + text)
        if text:
            self._pieces.append(text)
        return text

    def _mend(self, text: str) -> str:
        # A server that counts in UTF-16 can cut a character in two.
        self._half = text[-1] if "\ud800" <= text[-1] <= "\udbff" else ""
        return str(jsontext.well_formed(text.removesuffix(self._half)))

    def __bool__(self) -> bool:
        return bool(self._pieces)

    def __str__(self) -> str:
        return "".join(self._pieces)


@attrs.define(eq=False, repr=False)
class PartialCall:
    """A tool call that is still arriving."""

    id: str
    name: str
    arguments: Pieces = attrs.field(factory=Pieces)
    native: JSON = attrs.field(factory=dict)


@attrs.define(eq=False, repr=False)
class Block:
    """A part of a reply that is still arriving, with the vendor's own fields for it."""

    fields: JSON
    text: Pieces = attrs.field(factory=Pieces)
    call: PartialCall | None = None


class Decoder(abc.ABC):
    """Reads the events of one reply."""

    def __init__(self, request: Request, limits: Limits, tags: ThinkTags | None) -> None:
        self.deltas: list[Delta] = []
        """What there is to emit. The caller empties it."""
        self.stop: Stop | None = None
        """Set by the protocol's proof that the reply is complete."""
        self.ended = False
        """Set by the protocol's last event."""
        self.has_emitted = False
        self._model: str | None = None
        self._id: str | None = None
        self._totals: tuple[int, int, int, int, int] | None = None
        self._cost: Decimal | None = None
        self._billed: JSON = {}
        self._request = request
        self._tags = tags
        self._thought = Pieces()  # what stood between them
        self._tool_names: dict[str, str] = {}
        self._limits = limits
        self._call_ids: set[str] = set()
        self._prepare()

    @abc.abstractmethod
    def _prepare(self) -> None:
        """Make the protocol's own state."""

    @abc.abstractmethod
    def _read(self, event: JSON) -> bool:
        """Take one event. Return false if it is only a keep-alive."""

    @abc.abstractmethod
    def _read_whole(self, body: Any) -> bool:
        """Take a reply that came in one piece. Return false if it is something else."""

    @abc.abstractmethod
    def _parts(self) -> Iterable[Part]:
        """The parts of the complete reply."""

    @abc.abstractmethod
    def _citations(self, parts: list[Part]) -> Iterable[Citation]:
        """The sources that those parts name."""

    def resume(self) -> JSON | None:
        """What to add to the request, if it must be sent again for the rest of the same reply."""
        return None

    def _done(self) -> None:
        """Take ``[DONE]``, with which some servers end any protocol."""
        if self.stop is None:
            raise cut_short("The stream ended before the reply was complete")
        self.ended = True

    def feed(self, data: bytes, *, last: bool = False) -> bool:
        """Take one event's data, and say if it was progress. The ``last`` may have been cut."""
        if data.strip() == b"[DONE]":
            self._done()
            return False
        try:
            event = self._parse(data)
        except ValueError:
            if data.strip() and not last:
                raise _malformed(f"an event that is not JSON: {_start_of(data)}") from None
            return False
        try:
            return self._read(event)
        except WRONG_SHAPE as error:
            raise _malformed(
                f"an event that this protocol does not have: {_start_of(data)}"
            ) from error

    def feed_whole(self, data: bytes) -> bool:
        """Take a body that is no stream, and say if it was a reply."""
        try:
            body = self._parse(data)
        except ValueError:
            return False
        return self.take_whole(body)

    def take_whole(self, body: object) -> bool:
        """As `feed_whole`, for parsed JSON. Like a stream, it must say why the reply ended."""
        try:
            if not self._read_whole(body):
                return False
        except WRONG_SHAPE as error:
            raise _malformed("a reply that this protocol does not have") from error
        if self.stop is None:
            raise cut_short("The reply does not say that it is complete")
        self.ended = True
        return True

    def _parse(self, data: bytes) -> Any:
        limits = self._limits
        try:
            return jsontext.loads(data, limits.json_depth, limits.json_values)
        except jsontext.TooDeep:
            raise over_limit("json_depth", limits.json_depth) from None
        except jsontext.TooMany:
            raise over_limit("json_values", limits.json_values) from None

    @property
    def usage(self) -> Usage | None:
        """The totals so far. It is made on demand, as some servers send them in every event."""
        if self._totals is None:
            return None
        counts: JSON = dict(zip(_TOTALS, self._totals, strict=True))
        return Usage(**counts, cost=self._cost)

    def reply(self, origin: str) -> Reply:
        """The whole reply. This can add to `deltas`."""
        assert self.stop is not None
        if self._tags is not None:
            self._show_parted(*self._tags.finish())
        try:
            parts = list(self._parts())
        except WRONG_SHAPE as error:
            what = excerpt(repr(error), 200)
            raise _malformed(f"a reply that this protocol does not have ({what})") from error
        citations = self._sound_citations(parts)
        message = AssistantMessage(self._parted(parts), origin, citations=citations)
        if self._tags and self._tags.lacks_answer and self.stop == "end" and not message.tool_calls:
            raise IncompleteResponse("The reply ended with reasoning, and no answer. Try again.")
        stop = self.stop
        if stop in ("end", "tool_calls"):
            stop = "tool_calls" if message.tool_calls else "end"
        return Reply(message, stop, self.usage, billed=self._billed, model=self._model, id=self._id)

    def reply_with(self, caught: CaughtCall) -> Reply | None:
        """The reply that the provider turned down: its text, and a call that cannot be run."""
        names = [tool.name for tool in self._request.tools]
        if not names:
            return None
        said = ""
        with contextlib.suppress(ProviderError, *WRONG_SHAPE):
            said = AssistantMessage(self._parted(list(self._parts()))).text
        name = _first_named(names, caught.attempt) or _first_named(names, str(caught)) or names[0]
        why = f"the provider could not accept the call. {caught}"
        if caught.attempt:
            why += f"\nYou wrote: {excerpt(caught.attempt, _MAX_ATTEMPT)}"
        call = ToolCall(name, {}, new_call_id(), malformed=why)
        parts: list[Part] = [Text(said), call] if said else [call]
        # With no origin it is sent back as another model's call, which needs no signature.
        return Reply(AssistantMessage(parts), "tool_calls", self.usage, billed=self._billed)

    def _start_of_answer(self, is_tool: Iterable[bool]) -> int:
        """Which block a typed answer starts at, given which blocks are hosted tools' results.

        What a model says before it searches, or runs code, would spoil the JSON that follows.
        """
        if self._request.output is None:
            return 0
        return max((at for at, found in enumerate(is_tool) if found), default=0)

    def _sound_citations(self, parts: list[Part]) -> list[Citation]:
        found: list[Citation] = []
        with contextlib.suppress(*WRONG_SHAPE):  # a damaged citation does not spoil the answer
            found += self._citations(parts)
        if not found:
            return found
        length = sum(len(part.text) for part in parts if isinstance(part, Text))
        skipped = self._tags.skipped if self._tags else 0
        return [
            attrs.evolve(each, start=each.start - skipped, end=each.end - skipped)
            for each in sorted(dict.fromkeys(found), key=lambda each: each.start)
            if skipped <= each.start <= each.end <= length
        ]

    def _parted(self, parts: list[Part]) -> Iterator[Part]:
        """The parts, with the reasoning that stood between tags taken out of their text."""
        left = self._tags.skipped if self._tags else 0
        if self._thought:
            yield Thinking(str(self._thought), native={"field": "tags"})
        for part in parts:
            if left > 0 and isinstance(part, Text):
                if text := part.text[left:]:
                    yield attrs.evolve(part, text=text)
                left -= len(part.text)
            else:
                yield part

    def _say(self, pieces: Pieces, text: str) -> None:
        text = pieces.add(text)
        if self._tags is not None and self._tags.state != "answer":
            self._show_parted(*self._tags.feed(text))
        elif text:
            self.deltas.append(TextDelta(text))

    def _show_parted(self, thought: str, answer: str) -> None:
        self._think(self._thought, thought)
        if answer:
            self.deltas.append(TextDelta(answer))

    def _think(self, pieces: Pieces, text: str) -> None:
        if text := pieces.add(text):
            self._show_thought(text)

    def _show_thought(self, text: str) -> None:
        if self._tags is not None:
            self._tags.may_be_open = False  # the reasoning is parted from the answer already
        self.deltas.append(ReasoningDelta(text))

    def _count(
        self, input: Any, output: Any, cached: Any = 0, written: Any = 0, reasoning: Any = 0
    ) -> None:
        """Take the totals so far."""
        self._totals = count(input), count(output), count(cached), count(written), count(reasoning)

    def _bill(self, **fields: object) -> None:
        """Note what else bears on the price: counts, and the tier of service."""
        self._billed |= {k: v for k, v in fields.items() if v and isinstance(v, int | str)}

    def _identify(self, model: object, id: object) -> None:
        """Take the names that the server has for the model and for this response."""
        self._model = self._model or plain_id([model])
        self._id = self._id or plain_id([id])

    def _start_call(self, id: object, name: object) -> PartialCall:
        if not isinstance(id, str) or not id or id in self._call_ids:
            id = new_call_id()
        self._call_ids.add(id)
        return PartialCall(id, self._tool_name(name))

    def _tool_name(self, name: object) -> str:
        if not self._tool_names:
            for tool in self._request.tools:
                self._tool_names.setdefault(wire_name(tool.name), tool.name)
        return self._tool_names.get(string(name), string(name))

    def _add_arguments(self, call: PartialCall, fragment: object) -> None:
        """Take a piece of JSON text, or the whole value."""
        if not isinstance(fragment, str):
            fragment = "" if fragment is None else jsontext.dumps(fragment).decode()
        if fragment := call.arguments.add(fragment):
            self.deltas.append(CallDelta(call.id, call.name, fragment))

    def _finish_call(self, call: PartialCall) -> ToolCall:
        arguments, malformed = self._parse_arguments(str(call.arguments))
        return ToolCall(
            call.name, arguments, call.id, malformed=malformed, native=call.native or None
        )

    def _parse_arguments(self, text: str) -> tuple[JSON, str | None]:
        text = text.strip()
        cut = "the arguments stop part-way, probably cut off by the token limit; send less at once"
        if not text and self.stop == "length":
            return {}, cut
        bounds = self._limits.json_depth, self._limits.json_values
        try:
            value = jsontext.loads(text or "{}", *bounds)
            # Some models encode the object twice. Only that wrapping is undone, no value in it.
            while isinstance(value, str) and value.lstrip().startswith(("{", '"')):
                text = value.strip()
                value = jsontext.loads(text, *bounds)
        except (jsontext.TooDeep, jsontext.TooMany) as error:
            return {}, str(error)
        except ValueError as error:
            unfinished = text.startswith("{") and _is_unfinished(text, error)
            return {}, cut if unfinished else f"the arguments are not valid JSON ({error})"
        if value is None or isinstance(value, dict):
            return value or {}, None
        return {}, f"the arguments must be a JSON object, not {text[:60]}"


def with_offsets(parts: Iterable[Part]) -> Iterable[tuple[int, Text]]:
    """Each part of the answer, and the character at which it starts."""
    offset = 0
    for part in parts:
        if isinstance(part, Text):
            yield offset, part
            offset += len(part.text)


def _first_named(names: list[str], text: str) -> str | None:
    by_wire_name = {wire_name(name): name for name in names}
    words = re.findall(r"[\w-]+", text)
    return next((by_wire_name[word] for word in words if word in by_wire_name), None)


def _start_of(data: bytes) -> str:
    return repr(excerpt(data[:1000].decode(errors="replace"), 200))


def _is_unfinished(text: str, error: ValueError) -> bool:
    at_end = getattr(error, "pos", 0) >= len(text)
    return at_end or not text.endswith("}") or str(error).startswith("Unterminated")


def _malformed(what: str) -> ProviderError:
    return ProviderError(f"The server sent {what}. Check that base_url speaks this protocol.")
