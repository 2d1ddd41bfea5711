"""A child process that runs llama.cpp's server until its stdin closes."""

import mmap
import os
import sys
from importlib.resources import files
from typing import Any

import httpx2
import xllamacpp  # type: ignore[import-untyped]

from trio_agents.local._child import say, take_order

METADATA_SIZE = 128 << 20  # the vocabularies of today's models take a tenth of this
UINT32, STRING = 4, 8  # GGUF's numbers for these types
EMBEDDED_TOKENS = 2048  # an embedding model reads a text in one step, whose memory is its square


def metadata(path: str, key: str, kind: int = STRING) -> str | None:
    """A string from a GGUF file's header, or ``""`` for a value of another ``kind``.

    The ``gguf`` package takes seconds to find one.
    """
    field = len(key).to_bytes(8, "little") + key.encode() + kind.to_bytes(4, "little")
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if (start := data.find(field, 0, METADATA_SIZE)) < 0:
            return None
        data.seek(start + len(field))
        size = int.from_bytes(data.read(8), "little") if kind == STRING else 0
        return data.read(size).decode(errors="replace")


def is_for_embeddings(path: str) -> bool:
    """Whether the model says how to make one vector of a text's tokens."""
    key = f"{metadata(path, 'general.architecture')}.pooling_type"
    return metadata(path, key, UINT32) is not None


def lacks_only_tools(path: str) -> bool:
    """Whether the model speaks plain ChatML (llama.cpp's default), with no place for tools."""
    own = metadata(path, "tokenizer.chat_template") or "<|im_start|>"
    plain = "<|im_start|>" in own and not any(w in own for w in ("tools", "think", "<|im_sep|>"))
    return plain and metadata(path, "tokenizer.chat_template.tool_use") is None


def start(order: dict[str, Any]) -> Any:
    params = xllamacpp.CommonParams()
    params.model.path = order["path"]
    params.model_alias = {order["name"]}
    params.hostnames, params.port, params.api_keys = ["127.0.0.1"], 0, [order["key"]]
    params.n_parallel, params.n_ctx = order["parallel"], order["parallel"] * order["context"]
    params.cache_ram_mib = 512  # for the prompts of conversations that are not running
    params.ui = params.endpoint_slots = params.warmup = False
    params.verbosity = 1  # errors
    params.embedding = True
    if is_for_embeddings(order["path"]):
        params.n_batch = params.n_ubatch = min(order["context"], EMBEDDED_TOKENS)
    else:  # a chat model's last token is the only one that has seen the whole text
        params.pooling_type = xllamacpp.llama_pooling_type.LLAMA_POOLING_TYPE_LAST
    if lacks_only_tools(order["path"]):
        params.chat_template = (files("trio_agents.local") / "chatml.jinja").read_text("utf-8")
    return xllamacpp.Server(params)


def carries_tools(url: str, key: str) -> bool:
    """Whether a tool, a call and its result all reach the prompt. The server would not complain."""
    schema = {"type": "object", "properties": {"a": {"type": "string"}}}
    tool = {"name": "probe", "description": "the-description", "parameters": schema}
    call = {"name": "probe", "arguments": '{"a": "the-argument"}'}
    calls = [{"id": "call00001", "type": "function", "function": call}]
    messages = [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "call00001", "content": "the-result"},
    ]
    body = {"messages": messages, "tools": [{"type": "function", "function": tool}]}
    headers = {"Authorization": f"Bearer {key}"}
    with httpx2.Client(headers=headers, timeout=None, trust_env=False) as direct:
        response = direct.post(f"{url}/apply-template", json=body)
    prompt = response.json()["prompt"] if response.is_success else ""  # or the template raised
    return all(part in prompt for part in ("the-description", "the-argument", "the-result"))


def main() -> None:
    order = take_order()
    server = start(order)
    url = server.listening_address
    say(url=url, tools=carries_tools(url, order["key"]))
    sys.stdin.buffer.read()
    os._exit(0)


if __name__ == "__main__":
    main()
