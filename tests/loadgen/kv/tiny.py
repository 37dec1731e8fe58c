"""The tiny random model. Importing this skips the test module where the extra is not installed."""

import time

import numpy as np
import pytest

torch = pytest.importorskip("torch", reason='needs the extra: pip install ".[kv]"')
pytest.importorskip("transformers", reason='needs the extra: pip install ".[kv]"')

from loadgen.kv.arms import ARMS  # noqa: E402
from loadgen.kv.cache import Store  # noqa: E402
from loadgen.kv.engine import Engine  # noqa: E402
from loadgen.kv.manifest import TINY_MODEL, Setup  # noqa: E402
from loadgen.kv.model import load_model  # noqa: E402

torch.set_num_threads(1)
MODEL = load_model(TINY_MODEL)
CALIBRATED = {
    "growpage-random": {"rate": 0.5},
    "twinkv-streaming": {"threshold": 0.7},
    "twinkv-snapkv": {"threshold": 0.7},
    "headwise": {"threshold": 0.9, "sizes": [[8, 2**30], [20, 8]]},
    "headwise-sinks": {"threshold": 0.9, "sizes": [[8, 2**30], [20, 8]]},
}


def arm(name, **changes):
    kind, settings = ARMS[name]
    return kind, settings | CALIBRATED.get(name, {}) | changes


def text(length, seed=0):
    return np.random.default_rng(seed).integers(3, 256, length).tolist()


def store(tokens=2048, block_size=16, model=MODEL):
    return Store(model, tokens * model.token_bytes, block_size)


def engine(chosen, pool=None, **setup):
    return Engine(pool or store(), Setup(**setup), chosen, time.perf_counter)
