"""What a model asks of our tools, and what of a request goes into the log."""

import contextlib
import os
import tempfile
import types
from pathlib import Path

import httpx2

from tests.fuzz.oracle import as_lines
from tests.support.server import KEY
from trio_agents._agent.search import _search_in
from trio_agents._http.secrets import RequestLog
from trio_agents._paths import inside
from trio_agents.coding._clis.acp import _is_inside
from trio_agents.middleware._results import _matches
from trio_agents.models import ToolSpec

PATHS = [b"a/../b.txt", b"out/../x", b"loop/../out/x", b"file:a/%2e%2e/{b,~}"]
SPECS = [ToolSpec("listTickets", "List the open tickets.", {}), ToolSpec("get_2fa", "", {})]
BODY = {"input": [f"My key is {KEY}.", "data:image/png;base64," + "A" * 99], "id": "r"}


def placed(data):
    """A path that is taken to stay in a folder does. Nothing is opened."""
    path = os.fsdecode(data)
    with tempfile.TemporaryDirectory() as parent:
        root = Path(parent).resolve() / "root"
        (root / "a").mkdir(parents=True)
        (root / "out").symlink_to(root.parent)
        (root / "loop").symlink_to("loop")
        is_inside = _is_inside(path, str(root))
        with contextlib.suppress(OSError, ValueError):  # which its callers put into words
            is_inside = inside(root, path) is not None or is_inside
        if is_inside and not path.lower().startswith("file:") and os.path.exists(root / path):
            assert (root / path).resolve().is_relative_to(root)


def searched(data):
    """An input is a query, and on further lines a long result to look for it in."""
    query, _, text = data.decode(errors="replace").partition("\n")
    assert set(_search_in(SPECS, [query]).split("\n")[1:]) <= {spec.name for spec in SPECS}
    assert len(_matches(text, 0, query[:100] or "a", 500)) < 600


def logged(data):
    """Wherever a body has the key, the log does not."""
    lines = []
    logger = types.SimpleNamespace(debug=lambda form, *values: lines.append(form % values))
    log = RequestLog(logger, httpx2.URL("https://x.invalid"), {"x-api-key": KEY})
    log.request("POST", data)
    log.reply(data)
    assert KEY not in "".join(lines)


TARGETS = {
    "paths": (placed, lambda: PATHS),
    "queries": (searched, lambda: [b"open ticket\nNo.\nAn Open Ticket, and more.", b"get_2fa"]),
    "request-log": (logged, lambda: [as_lines([BODY])]),
}
