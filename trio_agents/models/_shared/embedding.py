"""Texts into requests for embeddings, and vectors out of the answers. No I/O."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs

from trio_agents._values.errors import CompositionError, ProviderError
from trio_agents.models._shared.shapes import JSON, WRONG_SHAPE


@attrs.frozen(eq=False, repr=False)
class Embedder:
    """One vendor's endpoint for embeddings."""

    path: str
    max_texts: int
    max_bytes: int
    """In one request. Vendors count tokens, and no token is shorter than a byte."""
    encode: Callable[[list[str]], JSON]
    decode: Callable[[Any], Iterable[Iterable[float]]]

    def batches(self, texts: list[str]) -> Iterator[list[str]]:
        """The texts in order, as many at a time as one request may hold."""
        batch: list[str] = []
        size = 0
        for text in texts:
            length = len(text.encode(errors="surrogatepass"))
            if batch and (len(batch) == self.max_texts or size + length > self.max_bytes):
                yield batch
                batch = []
                size = 0
            batch.append(text)
            size += length
        if batch:
            yield batch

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
