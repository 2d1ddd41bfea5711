"""Texts into requests for embeddings, and vectors out of the answers. No I/O."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs

from trio_agents._values.errors import CompositionError, ProviderError
from trio_agents.models._shared.encoding import in_batches
from trio_agents.models._shared.shapes import JSON, WRONG_SHAPE


@attrs.frozen(eq=False, repr=False, slots=False)
class Embedder:
    """One vendor's endpoint for embeddings."""

    path: str
    max_texts: int
    max_bytes: int
    """In one request. Vendors count tokens, and no token is shorter than a byte."""
    encode: Callable[[list[str]], JSON]
    decode: Callable[[Any], Iterable[Iterable[float]]]

    def batches(self, texts: list[str]) -> Iterator[list[str]]:
        sized = ((text, len(text.encode(errors="surrogatepass"))) for text in texts)
        return in_batches(sized, self.max_texts, self.max_bytes)

    def vectors(self, answer: object, count: int) -> list[list[float]]:
        try:
            vectors = [[float(number) for number in vector] for vector in self.decode(answer)]
        except WRONG_SHAPE:
            vectors = []
        if len(vectors) != count or not all(vectors):
            raise ProviderError(
                f"The server did not send one vector for each of {count} texts. "
                "Check that this is an embedding model, and that base_url speaks this protocol."
            )
        return vectors


def checked_texts(texts: Iterable[str]) -> list[str]:
    if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
        raise CompositionError(
            f"embed() takes a list of strings; got {type(texts).__name__}. For one, pass [text]."
        )
    texts = list(texts)
    for at, text in enumerate(texts):
        if not isinstance(text, str):
            raise CompositionError(f"embed() takes strings; texts[{at}] is {type(text).__name__}.")
        if not text:
            raise CompositionError(f"texts[{at}] is empty, and has no embedding. Leave it out.")
    return texts
