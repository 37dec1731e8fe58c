"""What the benchmark runs on: its identity, its clock and its energy counter."""

import os
import platform
import re
import shutil
import subprocess
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import torch

from loadgen.kv.corpus import Corpus
from loadgen.kv.manifest import Environment, Setup
from loadgen.kv.model import Model

RAPL_COUNTER = Path("/sys/class/powercap/intel-rapl:0/energy_uj")


def make_clock(setup: Setup) -> Callable[[], float]:
    read = time.process_time if setup.clock == "process-cpu" else time.perf_counter
    if setup.device == "cpu":
        return read

    def after_kernels() -> float:
        torch.cuda.synchronize()
        return read()

    return after_kernels


def load_average() -> float | None:
    """Over the last minute. Other work slows even a process's CPU clock, through shared cores and caches."""
    return os.getloadavg()[0] if hasattr(os, "getloadavg") else None


def read_joules(setup: Setup) -> float | None:
    """The whole CPU package's or GPU's counter, or None where it cannot be read."""
    if setup.device == "cuda":
        return _gpu_joules()
    try:
        return int(RAPL_COUNTER.read_text()) / 1e6
    except OSError:
        return None


def _gpu_joules() -> float | None:
    try:
        import pynvml  # type: ignore[import-not-found, import-untyped, unused-ignore]
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(0).uuid}")
        return float(pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)) / 1e3
    except pynvml.NVMLError:
        return None


def _cpu_name() -> str:
    details = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", details.read_text()) if details.exists() else None
    return found[1] if found else platform.machine()


def _gpu_driver() -> str | None:
    if not shutil.which("nvidia-smi"):
        return None
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.partition("\n")[0]


def describe(model: Model, corpus: Corpus) -> Environment:
    on_gpu = model.device.type == "cuda"
    return Environment(
        model_revision=model.revision,
        tokenizer_revision=model.revision,
        text_sha256=corpus.sha256,
        runtime=f"warmgate {version('warmgate')}",
        python=platform.python_version(),
        torch=version("torch"),
        transformers=version("transformers"),
        device_name=torch.cuda.get_device_name() if on_gpu else _cpu_name(),
        driver=_gpu_driver() if on_gpu else None,
        cuda=torch.version.cuda if on_gpu else None,
    )
