"""Converting a Llama-architecture model from safetensors to GGUF, with 8-bit weights."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import attrs
import gguf
import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from gguf import GGMLQuantizationType as Kind
from gguf import TokenType
from safetensors import safe_open

from trio_agents.local._sources import WHAT_WORKS, BadSource, choose_weights

Array = np.ndarray[Any, Any]

LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp knows each way of splitting text by a name. A wrong one would spoil the model quietly.
PRE_TOKENIZERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (LLAMA_3, "ByteLevel"): "llama-bpe",
}
SENTENCEPIECE = "default"


@attrs.frozen
class Tensor:
    name: str
    shape: tuple[int, ...]
    load: Callable[[], Array]

    @property
    def kind(self) -> Kind:
        return Kind.Q8_0 if len(self.shape) == 2 and self.shape[1] % 32 == 0 else Kind.F32


def describe(folder: Path) -> dict[str, Any]:
    """The model's configuration with its defaults filled in, if it is one that can be converted."""
    stated = json.loads((folder / "config.json").read_bytes())
    config = {key: value for key, value in stated.items() if value is not None}
    if config.get("model_type") != "llama" or "quantization_config" in config:
        kind = "quantized" if "quantization_config" in config else repr(config.get("model_type"))
        raise BadSource(f"Its safetensors are {kind}: use a GGUF file of this model. {WHAT_WORKS}")
    heads = config["num_attention_heads"]
    config.setdefault("num_key_value_heads", heads)
    config.setdefault("head_dim", config["hidden_size"] // heads)
    rope = {"rope_theta": config.get("rope_theta", 10_000)}
    rope |= config.get("rope_parameters") or config.get("rope_scaling") or {}
    rope.setdefault("rope_type", rope.get("type", "default"))
    for what, value, known in [
        ("rotary scaling", rope["rope_type"], ("default", "linear", "llama3")),
        ("activation", config.get("hidden_act", "silu"), ("silu",)),
    ]:
        if value not in known:
            raise BadSource(f"Its {what}, {value!r}, cannot be converted. Use a GGUF file of it.")
    pre_tokenizer(json.loads((folder / "tokenizer.json").read_bytes()))
    return config | {"rope": rope}


def convert(folder: Path, target: Path, advance: Callable[[float], object]) -> None:
    """Write ``target``, one tensor at a time, calling ``advance`` with each one's share."""
    config = describe(folder)
    tensors = _tensors(folder, config)
    writer = gguf.GGUFWriter(target, "llama")
    _add_dimensions(writer, config)
    add_vocabulary(writer, folder, config["vocab_size"])
    for tensor in tensors:
        size = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, tensor.kind))
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), size, tensor.kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    total = sum(math.prod(tensor.shape) for tensor in tensors)
    for tensor in tensors:
        writer.write_tensor_data(gguf.quantize(tensor.load().astype(np.float32), tensor.kind))
        advance(math.prod(tensor.shape) / total)
    writer.close()


def _add_dimensions(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config.get("max_position_embeddings", 2048))
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-6))
    writer.add_rope_dimension_count(config["head_dim"])
    writer.add_rope_freq_base(config["rope"]["rope_theta"])
    if config["rope"]["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(config["rope"]["factor"])


def _tensors(folder: Path, config: dict[str, Any]) -> list[Tensor]:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    tensors = []
    for shard in choose_weights(os.listdir(folder)):
        file: Any = safe_open(folder / shard, "numpy")
        for key in file.keys():  # noqa: SIM118  (not a dict)
            if key.endswith("rotary_emb.inv_freq"):
                continue  # derived from the configuration
            if (name := names.get_name(key, try_suffixes=(".weight", ".bias"))) is None:
                raise BadSource(f"Its tensor {key!r} is no part of a Llama model. {WHAT_WORKS}")
            shape = tuple(file.get_slice(key).get_shape())
            tensors.append(Tensor(name, shape, partial(_load, file, key, config["head_dim"])))
    if config["rope"]["rope_type"] == "llama3":
        divisors = _llama3_divisors(config["rope"], config["head_dim"])
        tensors.append(Tensor("rope_freqs.weight", divisors.shape, divisors.copy))
    return tensors


def _load(file: Any, key: str, head_size: int) -> Array:
    array: Array = file.get_tensor(key)
    if ".q_proj." in key or ".k_proj." in key:
        # Transformers rotates row i of a head with row i + half; llama.cpp, neighbouring rows.
        halves = array.reshape(-1, 2, head_size // 2, *array.shape[1:])
        return halves.swapaxes(1, 2).reshape(array.shape)
    return array


def _llama3_divisors(rope: dict[str, Any], head_size: int) -> Array:
    """By how much Llama 3.1 slows each rotation: not the fast ones, fully the slow ones."""
    frequencies = float(rope["rope_theta"]) ** -(np.arange(0, head_size, 2) / head_size)
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    fast = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return np.asarray(1 / (fast + (1 - fast) / rope["factor"]))


# The tokenizer


def pre_tokenizer(tokenizer: dict[str, Any]) -> str:
    """llama.cpp's name for how ``tokenizer`` splits text."""
    pre = tokenizer.get("pre_tokenizer") or {}
    parts = pre.get("pretokenizers", [pre] if pre else [])
    steps = tuple(part.get("pattern", {}).get("Regex", part["type"]) for part in parts)
    if tokenizer["model"].get("type") == "BPE":
        if tokenizer["model"].get("byte_fallback") and steps in [(), ("Metaspace",)]:
            return SENTENCEPIECE
        if steps in PRE_TOKENIZERS and not tokenizer.get("normalizer"):
            return PRE_TOKENIZERS[steps]
    raise BadSource(
        "Only the tokenizers of SmolLM, GPT-2, Llama 2 and Llama 3 can be converted, and it has "
        "another. Use a GGUF file of this model."
    )


def add_vocabulary(writer: gguf.GGUFWriter, folder: Path, size: int) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    pre = pre_tokenizer(tokenizer)
    tokens, kinds = [f"[PAD{index}]" for index in range(size)], [TokenType.UNUSED] * size
    for text, index in tokenizer["model"]["vocab"].items():
        byte = pre == SENTENCEPIECE and len(text) == 6 and text.startswith("<0x")
        tokens[index], kinds[index] = text, TokenType.BYTE if byte else TokenType.NORMAL
    for added in tokenizer.get("added_tokens", ()):
        if added["id"] < size:
            tokens[added["id"]] = added["content"]
            kinds[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    writer.add_tokenizer_model("llama" if pre == SENTENCEPIECE else "gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    if pre == SENTENCEPIECE:
        writer.add_token_scores(_scores(tokens, tokenizer["model"]["merges"]))
    special = gguf.SpecialVocab(folder, load_merges=pre != SENTENCEPIECE, n_vocab=size)
    special.add_to_gguf(writer, quiet=True)


def _scores(tokens: list[str], merges: list[str | list[str]]) -> list[float]:
    """SentencePiece joins the pair with the best score, so an earlier merge gets a better one."""
    ranks: dict[str, int] = {}
    for rank, pair in enumerate(merges):
        ranks.setdefault("".join(pair.split(" ") if isinstance(pair, str) else pair), rank)
    return [-float(ranks.get(token, len(merges))) for token in tokens]
