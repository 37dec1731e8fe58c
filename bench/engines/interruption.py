"""Measures how much later a real request starts when it arrives during a refill.

python -m bench.engines.interruption vllm llamacpp
"""

import asyncio
import json
import os
import random
import secrets
import statistics
import time
from pathlib import Path

import aiohttp
import psutil
import typer

from bench.engines.launch import MODEL, RESULTS, Engine, isolate, warm_up
from gateway.errors import run_command
from loadgen.replay.processes import run_gateway
from loadgen.replay.text import words

PREFIX_TOKENS = 2_000
QUESTION_TOKENS = 16
STEP_SECONDS = {"in steps (the default)": 1.0, "in one piece": 3_600.0}


def _chat(role: str, tokens: int) -> dict[str, object]:
    return {"model": MODEL, "messages": [{"role": role, "content": words(secrets.token_hex(8), tokens)}]}


async def _first_token_seconds(url: str) -> float:
    body, started = _chat("user", QUESTION_TOKENS) | {"max_tokens": 1}, time.monotonic()
    async with aiohttp.request(
        "POST", f"{url}/v1/chat/completions", json=body, raise_for_status=True
    ) as reply:
        await reply.read()
    return time.monotonic() - started


async def _working(engine: Engine) -> bool:
    """By CPU time, since an engine's gauges lag."""
    root = psutil.Process(engine.pids[-1])
    family = [root, *root.children(recursive=True)]
    before = sum(process.cpu_times().user for process in family)
    await asyncio.sleep(0.3)
    return bool(sum(process.cpu_times().user for process in family) - before > 0.06)


async def _trial(engine: Engine, folder: Path, step_seconds: float, offset: float) -> float:
    """A new gateway starts to warm a new prompt, and a short request comes `offset` seconds into that."""
    prompt = folder / "keep-warm.json"
    prompt.write_text(json.dumps(_chat("system", PREFIX_TOKENS)))
    pool = {"refill_share": 1.0, "refill_step_seconds": step_seconds}
    upstream = {"urls": [engine.url], "kind": engine.recipe.kind, "keep_warm": [str(prompt)], "pool": pool}
    async with run_gateway({"upstreams": [upstream]}, folder) as gateway, asyncio.timeout(300):
        while not await _working(engine):
            pass
        await asyncio.sleep(offset)
        if not await _working(engine):
            raise RuntimeError("the refill was over before the request arrived")
        seconds = await _first_token_seconds(gateway.url)
    while await _working(engine):
        pass
    return seconds


async def _measure(name: str, trials: int, folder: Path) -> None:
    async with Engine(name, folder) as engine:
        await warm_up(engine)
        config = {"policy": "demand-only", "upstreams": [{"urls": [engine.url], "kind": engine.recipe.kind}]}
        async with run_gateway(config, folder) as gateway:
            idle = statistics.median([await _first_token_seconds(gateway.url) for _ in range(trials)])
        print(f"{engine.recipe.label}: first token after {idle:.2f} s on an idle engine.")
        offsets = [random.Random(trial).uniform(0.5, 4.0) for trial in range(trials)]
        for way, step_seconds in STEP_SECONDS.items():
            later = [await _trial(engine, folder, step_seconds, offset) - idle for offset in offsets]
            print(
                f"  During a refill of {PREFIX_TOKENS:,} tokens {way}: {statistics.median(later):.2f} s later"
                f" at the median, {max(later):.2f} s at most. Load average {os.getloadavg()[0]:.1f}."
            )


def main(engines: list[str], trials: int = 5, results: Path = RESULTS) -> None:
    isolate()
    for name in engines:
        asyncio.run(_measure(name, trials, results.resolve() / f"interruption-{name}"))


if __name__ == "__main__":
    run_command(lambda: typer.run(main))
