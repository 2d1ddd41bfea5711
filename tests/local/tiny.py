"""A Llama model with random weights, small enough to make in every test."""

import json

import ml_dtypes
import numpy as np
from gguf.vocab import bytes_to_unicode
from safetensors.numpy import save_file

from trio_agents.local._gguf import convert

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TOKENS = [*SPECIAL, *bytes_to_unicode().values(), "he"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONFIG = {
    "model_type": "llama",
    "vocab_size": len(TOKENS),
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "rope_theta": 100.0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SHAPES = {
    "model.embed_tokens": (len(TOKENS), 64),
    "model.layers.0.input_layernorm": (64,),
    "model.layers.0.self_attn.q_proj": (64, 64),
    "model.layers.0.self_attn.k_proj": (32, 64),
    "model.layers.0.self_attn.v_proj": (32, 64),
    "model.layers.0.self_attn.o_proj": (64, 64),
    "model.layers.0.post_attention_layernorm": (64,),
    "model.layers.0.mlp.gate_proj": (96, 64),
    "model.layers.0.mlp.up_proj": (96, 64),
    "model.layers.0.mlp.down_proj": (64, 96),
    "model.norm": (64,),
    "lm_head": (len(TOKENS), 64),
}


def weights():
    random = np.random.default_rng(0)
    arrays = {
        name: random.normal(1 if len(shape) == 1 else 0, 0.2, shape)
        for name, shape in SHAPES.items()
    }
    # It writes printable ASCII, and ends only when a grammar leaves it no other choice.
    arrays["lm_head"][[not (len(t) == 1 and t.isascii()) for t in TOKENS]] = 0
    return {name: array.astype(ml_dtypes.bfloat16) for name, array in arrays.items()}


def write_folder(folder, template=CHATML, **config):
    folder.mkdir()
    save_file({f"{k}.weight": v for k, v in weights().items()}, folder / "model.safetensors")
    vocabulary = {token: index for index, token in enumerate(TOKENS)}
    tokenizer = {
        "added_tokens": [{"id": i, "content": t, "special": True} for i, t in enumerate(SPECIAL)],
        "pre_tokenizer": {"type": "ByteLevel"},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [["h", "e"]]},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    return folder


def write_gguf(path, template=CHATML, **config):
    convert(write_folder(path.with_suffix(""), template, **config), path, lambda share: None)
    return path


def log_probabilities(tokens, divisors=1):
    """Of the next token, as Transformers defines the model. ``divisors`` slow the rotations."""
    w = {name.split(".")[-1]: array.astype(np.float64) for name, array in weights().items()}
    count = len(tokens)
    angles = np.outer(np.arange(count), CONFIG["rope_theta"] ** -(np.arange(8) / 8) / divisors)
    angles = np.tile(angles, 2)

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * w[name]

    def heads(x, name):
        split = (x @ w[name].T).reshape(count, -1, 16).swapaxes(0, 1)
        return split.repeat(4 // len(split), axis=0)

    def rotate(x):
        return x * np.cos(angles) + np.concatenate([-x[..., 8:], x[..., :8]], -1) * np.sin(angles)

    x = w["embed_tokens"][tokens]
    h = norm(x, "input_layernorm")
    query, key = rotate(heads(h, "q_proj"))[:, -1:], rotate(heads(h, "k_proj"))
    attention = np.exp(query @ key.swapaxes(1, 2) / 4)
    attention /= attention.sum(-1, keepdims=True)
    x = x[-1] + w["o_proj"] @ (attention @ heads(h, "v_proj")).ravel()
    h = norm(x, "post_attention_layernorm")
    gate = w["gate_proj"] @ h
    x = x + w["down_proj"] @ (gate / (1 + np.exp(-gate)) * (w["up_proj"] @ h))
    logits = w["lm_head"] @ norm(x, "norm")
    return logits - np.log(np.exp(logits).sum())
