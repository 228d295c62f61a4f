#!/usr/bin/env python3
"""Download a small Llama-architecture chat model and write it as GGUF for llama-server.

Usage: small_model_to_gguf.py OUT.gguf [HuggingFaceTB/SmolLM2-360M-Instruct]
"""

import json
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from huggingface_hub import hf_hub_download


def tensors(path: str) -> Iterator[tuple[str, np.ndarray]]:
    """Each bfloat16 tensor of a safetensors file, widened to float32."""
    raw = np.memmap(path, dtype=np.uint8, mode="r")
    (header_len,) = struct.unpack("<Q", raw[:8])
    header = json.loads(bytes(raw[8 : 8 + header_len]))
    header.pop("__metadata__", None)
    for name, info in header.items():
        if info["dtype"] != "BF16":
            sys.exit(f"{name} is {info['dtype']}; only BF16 is read")
        start, end = (8 + header_len + offset for offset in info["data_offsets"])
        widened = raw[start:end].view(np.uint16).astype(np.uint32) << 16
        yield name, widened.view(np.float32).reshape(info["shape"])


def interleave_rope(weight: np.ndarray, heads: int) -> np.ndarray:
    """llama.cpp pairs rotary dimensions (0, 1); the hub's layout pairs (0, half)."""
    return weight.reshape(heads, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)


def main(out: str, repo: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    def load(name: str) -> Any:
        return json.loads(Path(hf_hub_download(repo, name)).read_text())

    config, tokenizer = load("config.json"), load("tokenizer.json")
    writer = gguf.GGUFWriter(out, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    vocab = tokenizer["model"]["vocab"]
    tokens = sorted(vocab, key=vocab.get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    # The model's own template has no place for tools.
    writer.add_chat_template(Path(__file__).with_name("tool_chat_template.jinja").read_text())

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in tensors(hf_hub_download(repo, "model.safetensors")):
        if name.endswith("q_proj.weight"):
            weight = interleave_rope(weight, config["num_attention_heads"])
        elif name.endswith("k_proj.weight"):
            weight = interleave_rope(weight, config["num_key_value_heads"])
        stored = weight.astype(np.float16) if weight.ndim == 2 else weight
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
