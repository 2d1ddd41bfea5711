"""From a source to a running model, by way of two child processes: `_fetch` and `_server`."""

from __future__ import annotations

import os
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import trio

from trio_agents._nursery import open_nursery
from trio_agents._values.checks import whole_number
from trio_agents._values.errors import CompositionError
from trio_agents.local import _sources as sources
from trio_agents.local._child import open_helper, raise_when_dead
from trio_agents.local._model import LocalModel, ToollessModel
from trio_agents.local._sources import WHAT_WORKS, BadSource
from trio_agents.models import OpenAIChat

DEFAULT = "HuggingFaceTB/SmolLM2-360M-Instruct"
"""Small enough for any laptop, and too weak for real work."""

_FETCHER, _SERVER = "trio_agents.local._fetch", "trio_agents.local._server"


@asynccontextmanager
async def serve(
    source: str | os.PathLike[str] = DEFAULT, *, context: int = 8192, parallel: int = 2
) -> AsyncIterator[OpenAIChat]:
    """Run a model on this machine for the length of an ``async with`` block.

    The first use of a source downloads and converts it, with progress on stderr. Cancelling that
    leaves nothing in the cache. Later uses need no network.

    A model's folder in the cache appears whole or not at all, and of two processes that want it,
    one prepares it and the other waits. A folder of your own is converted again when its files
    change, and your own GGUF files are used where they are.

    :param source: A GGUF file; or a folder or Hugging Face repository (``"owner/name"``) that
        holds GGUF files or Llama-architecture safetensors. ``"owner/name:Q8_0"`` picks one of
        several GGUF files by the end of its name.
    :param context: The most tokens in one conversation. Memory grows with ``context * parallel``.
    :param parallel: How many requests are answered at once. Further ones wait their turn.
    :raises CompositionError: if ``source`` is none of the above.
    :raises CommandError: if it cannot be fetched or loaded, or if the server dies, which
        cancels the block.
    """
    whole_number("serve(context=)", context, least=256)
    whole_number("serve(parallel=)", parallel, least=1)
    try:
        name, path = await _prepare(source)
    except BadSource as error:
        raise CompositionError(f"Cannot serve {os.fspath(source)!r}. {error}") from None
    key = secrets.token_urlsafe(32)
    order = {"path": str(path), "name": name, "key": key, "context": context, "parallel": parallel}
    doing = f"Serving {path} with llama.cpp"
    async with open_helper(_SERVER, order, doing=doing, grace=0) as (server, ready):
        kind = LocalModel if ready["tools"] else ToollessModel
        async with open_nursery() as nursery:
            nursery.start_soon(raise_when_dead, server, doing)
            yield kind(name, base_url=f"{ready['url']}/v1", api_key=key, provider="local")
            nursery.cancel_scope.cancel()


async def _prepare(source: str | os.PathLike[str]) -> tuple[str, Path]:
    """The model's name and its GGUF file, which is made if need be."""
    name, path, order = await trio.to_thread.run_sync(_locate, source)
    if order:
        try:
            order["entry"] = str(path)
            async with open_helper(_FETCHER, order, doing=f"Preparing {name}", grace=2):
                pass
        finally:
            with trio.CancelScope(shield=True):  # in case the child was killed before it could
                await trio.to_thread.run_sync(sources.discard_abandoned)
    return name, await trio.to_thread.run_sync(_model_file, path)


def _locate(source: str | os.PathLike[str]) -> tuple[str, Path, dict[str, str | None] | None]:
    """A name, the file or folder with the model, and the order that makes it if it is missing."""
    sources.discard_abandoned()
    path = Path(os.path.abspath(os.path.expanduser(source)))
    order: dict[str, str | None]
    if source and os.path.exists(path):
        name = path.name.removesuffix(".gguf")
        if not path.is_dir() or sources.choose_gguf(names := os.listdir(path)):
            return name, path, None
        files = [*sources.choose_weights(names), *(n for n in sources.DESCRIPTIONS if n in names)]
        stats = [(path / file).stat() for file in files]
        order = {"folder": str(path)}
        entry = sources.cache_entry(
            name, (order, [(stat.st_size, stat.st_mtime_ns) for stat in stats])
        )
    elif isinstance(source, str) and (match := sources.REPOSITORY.fullmatch(source)):
        name, order = source, match.groupdict()
        entry = sources.cache_entry(name, source)
    else:
        raise BadSource(f"There is no such file or folder. {WHAT_WORKS}")
    return name, entry, None if entry.exists() else order


def _model_file(path: Path) -> Path:
    if path.is_dir():
        if not (shards := sources.choose_gguf(os.listdir(path))):
            raise BadSource(f"Its copy in the cache has lost its files. Remove {path}.")
        path /= shards[0]
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise BadSource(f"{path} is not a GGUF file. {WHAT_WORKS}")
    return path
