"""Tool names and call ids, in forms that providers accept."""

from __future__ import annotations

import functools
import hashlib
import re

_TOOL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")

CALL_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
"""What all four protocols accept."""


@functools.lru_cache(maxsize=4096)
def wire_name(name: str) -> str:
    """The name itself if every provider takes it. It never depends on the other tools."""
    if _TOOL_NAME.fullmatch(name):
        return name
    stem = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    stem = stem if _TOOL_NAME.match(stem) else f"_{stem}"
    return f"{stem[:54]}_{short_digest(name)}"


def short_digest(text: str) -> str:
    # Nine letters and digits, which is the only form of id that Mistral takes.
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:9]
