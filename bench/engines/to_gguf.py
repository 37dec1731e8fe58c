"""Converts a small Llama-architecture checkpoint with a SmolLM tokenizer to a float32 GGUF file.

Usage: python to_gguf.py MODEL_FOLDER OUT.gguf. conda-forge's llama.cpp ships no converter.
"""

import json
import sys
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  Teaches NumPy the bfloat16 that the weights are stored in.
import numpy as np
from safetensors.numpy import load_file

SETTINGS = {
    "num_hidden_layers": gguf.GGUFWriter.add_block_count,
    "hidden_size": gguf.GGUFWriter.add_embedding_length,
    "intermediate_size": gguf.GGUFWriter.add_feed_forward_length,
    "num_attention_heads": gguf.GGUFWriter.add_head_count,
    "num_key_value_heads": gguf.GGUFWriter.add_head_count_kv,
    "max_position_embeddings": gguf.GGUFWriter.add_context_length,
    "rope_theta": gguf.GGUFWriter.add_rope_freq_base,
    "rms_norm_eps": gguf.GGUFWriter.add_layer_norm_rms_eps,
}


def write_vocabulary(writer: gguf.GGUFWriter, folder: Path) -> None:
    vocabulary = gguf.BpeVocab(folder)
    special = gguf.SpecialVocab(folder, load_merges=True)
    added = json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]
    control = {token["content"] for token in added if token["special"]}
    texts = [text for text, _, _ in vocabulary.all_tokens()]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(texts)
    writer.add_token_types([gguf.TokenType.CONTROL if t in control else gguf.TokenType.NORMAL for t in texts])
    writer.add_add_bos_token(False)
    special.add_to_gguf(writer)


def write_weights(writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any]) -> None:
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head = config["hidden_size"] // config["num_attention_heads"]
    # Transformers rotates row i of a head with row i + head/2, llama.cpp with its neighbour.
    neighbours = np.arange(head).reshape(2, -1).ravel(order="F")
    for name, stored in load_file(folder / "model.safetensors").items():
        weights = stored.astype(np.float32)
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weights = np.vstack([rows[neighbours] for rows in np.vsplit(weights, len(weights) // head)])
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weights)


def convert(folder: Path, target: Path) -> None:
    config = json.loads((folder / "config.json").read_bytes())
    writer = gguf.GGUFWriter(target, arch="llama")
    for setting, add in SETTINGS.items():
        add(writer, config[setting])
    write_vocabulary(writer, folder)
    write_weights(writer, folder, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    convert(Path(sys.argv[1]), Path(sys.argv[2]))
