"""Reasoning that an open model writes into its answer, between ``<think>`` tags. No I/O."""

from __future__ import annotations

import re
from typing import Literal

_OPEN = "<think>"
_CLOSE = "</think>"
_EITHER = re.compile(f"{_OPEN}|{_CLOSE}")


class ThinkTags:
    """Parts a model's reasoning from its answer, wherever the pieces of their text are cut.

    The reasoning is a ``<think>`` element at the start. Some chat templates write the opening tag
    themselves, so the reply has only the closing one. If it ``may_be_open`` in that way, a reply
    that starts with no tag is held back until a tag, or its end, shows which of the two it is.
    """

    def __init__(self, *, may_be_open: bool) -> None:
        self.may_be_open = may_be_open
        self.state: Literal["undecided", "inside", "after", "answer"] = "undecided"
        self.skipped = 0
        """How many characters have come that were not given as the answer."""
        self._undecided: list[str] = []
        self._tail = ""  # what may turn out to be a tag
        self._opened = False

    @property
    def lacks_answer(self) -> bool:
        """Whether the text ended in a way that leaves us unsure that the model was done."""
        return self.state == "inside" or (self.state == "after" and not self._opened)

    def feed(self, text: str) -> tuple[str, str]:
        """The reasoning and the answer that ``text`` adds."""
        self.skipped += len(text)
        text = self._tail + text
        self._tail = thought = ""
        if self.state == "undecided":
            text = self._decide(text)
        if self.state == "inside":
            thought, closed, text = text.partition(_CLOSE)
            if closed:
                self.state = "after"
            else:
                thought = self._hold_tail(thought)
        if self.state == "after":
            text = text.lstrip()
            if text:
                self.state = "answer"
        self.skipped -= len(text)
        return thought, text

    def finish(self) -> tuple[str, str]:
        """What was still held back."""
        if self.state == "undecided":
            self.skipped = 0
            return "", "".join(self._undecided) + self._tail
        return self._tail, ""

    def _decide(self, text: str) -> str:
        """Return all the text so far once its first tag has come, and nothing until then."""
        start = text.lstrip()
        if not (self.may_be_open or _OPEN.startswith(start[: len(_OPEN)])):
            self.state = "answer"
            return "".join(self._undecided) + text
        tag = _EITHER.search(text)
        if tag is None:
            self._undecided.append(self._hold_tail(text))
            return ""
        before = "".join(self._undecided) + text[: tag.start()]
        self._undecided.clear()
        if tag[0] == _OPEN and not before.strip():
            self.state = "inside"
            self._opened = True
            return text[tag.end() :]
        # An opening tag in the middle of a text is part of what the model has to say.
        self.state = "answer" if tag[0] == _OPEN else "inside"
        return before + text[tag.start() :]

    def _hold_tail(self, text: str) -> str:
        at = text.rfind("<")
        if at >= 0 and (_OPEN.startswith(text[at:]) or _CLOSE.startswith(text[at:])):
            self._tail = text[at:]
            return text[:at]
        return text
