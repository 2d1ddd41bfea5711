"""Having Claude cite the documents that it is sent. No I/O.

A request is refused unless all of its documents, or none, ask for citations. A citation names its
document by a number, which is wrong once a history is compacted or shared sources have changed.
"""

from __future__ import annotations

from trio_agents.models._shared.decoder import JSON, without

ENABLED = {"citations": {"enabled": True}}


def fit(turns: list[JSON], enabled: bool) -> None:
    """Have the documents cited if ``enabled``, and drop the citations that point at none."""
    titles: list[object] = []  # of the documents so far that can be cited
    has_fetched = False  # a fetched page is a document too, and only the server numbers those
    for turn in turns:
        for at, block in enumerate(turn["content"]):
            if block["type"] == "web_fetch_tool_result":
                has_fetched = True
            elif block["type"] == "text":
                if block.get("citations") and not has_fetched:
                    turn["content"][at] = _without_stale(block, titles)
            elif enabled and turn["role"] == "user":
                for document in _documents(block):
                    document.update(ENABLED)
                    titles.append(document.get("title"))


def _documents(block: JSON) -> list[JSON]:
    blocks = block["content"] if block["type"] == "tool_result" else [block]
    return [each for each in blocks if each["type"] == "document"]


def _without_stale(block: JSON, titles: list[object]) -> JSON:
    def stands(citation: JSON) -> bool:
        index = citation.get("document_index")
        if not isinstance(index, int):
            return index is None
        return titles[index : index + 1] == [citation.get("document_title")]

    if kept := [citation for citation in block["citations"] if stands(citation)]:
        return block | {"citations": kept}
    return without(block, "citations")
