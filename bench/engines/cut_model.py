"""Copies a Llama-architecture checkpoint with only its first layers, so that a CPU can prefill long prompts.

Usage: python cut_model.py MODEL_FOLDER OUT_FOLDER LAYERS. The copy caches like any model, and talks nonsense.
"""

import json
import re
import shutil
import sys
from pathlib import Path

import ml_dtypes  # noqa: F401  Teaches NumPy the bfloat16 that the weights are stored in.
from safetensors.numpy import load_file, save_file


def cut(source: Path, target: Path, layers: int) -> None:
    target.mkdir(exist_ok=True)
    for path in (*source.glob("*.json"), *source.glob("*.txt")):
        shutil.copyfile(path, target / path.name)
    config = json.loads((source / "config.json").read_bytes())
    (target / "config.json").write_text(json.dumps(config | {"num_hidden_layers": layers}))
    kept = {
        name: weights
        for name, weights in load_file(source / "model.safetensors").items()
        if not (layer := re.match(r"model\.layers\.(\d+)\.", name)) or int(layer[1]) < layers
    }
    save_file(kept, target / "model.safetensors", metadata={"format": "pt"})


if __name__ == "__main__":
    cut(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
