"""Replays a churn trace and a scaled slice of the Mooncake trace on llama.cpp, with and without warming.

    bench/engines/setup.sh llamacpp && python -m bench.engines.llamacpp --mooncake conversation_trace.jsonl

It fails unless warming kept the hot prefixes cached, by the engine's own token counts.
"""

import asyncio
import os
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from bench.engines import workload
from bench.engines.launch import MODEL, RESULTS, SLOTS, Engine, scrape
from gateway.errors import run_command
from loadgen.replay.options import Hooks, Options
from loadgen.replay.run import run_replay
from loadgen.reports import emit
from loadgen.traces import Trace, read_trace

QUESTION_TOKENS = 72
"""This build prefills a batch of under 64 tokens ten times slower a token, so 20 take longer than 72."""
SLICE_ROWS = 40
SLICE_SCALE = 1 / 64
SLICE_SECONDS = 300.0
_SETTLED_SECONDS = 4.0
_MOST_COLD_HIT_RATE, _LEAST_WARMED_HIT_RATE = 0.15, 0.7


async def _until_idle(engine: Engine) -> None:
    """Stretches a quiet spell for as long as the refills take, so that a slow machine passes too."""
    quiet_since, computed = time.monotonic(), 0.0
    while time.monotonic() - quiet_since < _SETTLED_SECONDS:
        counts = await scrape(f"{engine.url}/metrics")
        if counts["llamacpp:requests_processing"] or counts["llamacpp:prompt_tokens_total"] != computed:
            quiet_since, computed = time.monotonic(), counts["llamacpp:prompt_tokens_total"]
        await asyncio.sleep(0.25)


async def _churn(engine: Engine, options: Options, folder: Path, short: bool) -> bool:
    if short:
        work = workload.churn(folder, bursts=1, quiet=0, restart=False, burst=SLOTS)
        options = replace(options, scale=0.25, max_output=1)
    else:
        work = workload.churn(
            folder, bursts=3, quiet=30, restart=False, burst=SLOTS, question_tokens=QUESTION_TOKENS
        )
    events = work.events(engine.restart, (lambda: _until_idle(engine)) if short else None)
    replay = await run_replay(work.trace, options, Hooks(events=events, engine_pids=lambda: engine.pids))
    cold, warmed = (workload.hot_requests(run.results, work.after_churn) for run in replay.runs)
    replay.report.notes += [workload.comparison("Hot requests after a burst", cold, warmed), _load()]
    emit(replay.report)
    return (
        cold.hit_rate <= _MOST_COLD_HIT_RATE
        and warmed.hit_rate >= _LEAST_WARMED_HIT_RATE
        and not any(arm.failures for arm in replay.report.arms)
    )


def _slice(path: Path) -> Trace:
    """Whole conversations, evenly spaced: consecutive rows would hold no second turn."""
    trace = read_trace(path)
    names = [request.chain[request.opening - 1] for request in trace.requests]
    kept = set([*dict.fromkeys(names)][:: max(1, len(names) // SLICE_ROWS)])
    requests = [request for request, name in zip(trace.requests, names, strict=True) if name in kept]
    return msgspec.structs.replace(trace, requests=requests)


async def _mooncake(engine: Engine, options: Options, trace: Trace) -> bool:
    options = replace(options, scale=SLICE_SCALE, speed=max(1.0, trace.requests[-1].at / SLICE_SECONDS))
    replay = await run_replay(trace, options, Hooks(engine_pids=lambda: engine.pids))
    replay.report.notes.append(_load())
    emit(replay.report)
    return not any(arm.failures for arm in replay.report.arms)


def _load() -> str:
    return f"Load average {os.getloadavg()[1]:.1f}."


async def _run(mooncake: Trace | None, short: bool, folder: Path) -> bool:
    async with Engine("llamacpp", folder) as engine:
        options = Options(
            upstreams=[engine.url],
            kind="llamacpp",
            model=MODEL,
            max_output=4,
            gateway_config={"warm_client_keys": True},
        )
        passed = await _churn(engine, options, folder, short)
        if mooncake is not None:
            return await _mooncake(engine, options, mooncake) and passed
        if not short:
            print("The Mooncake slice: not measured: no --mooncake file was given.")
        return passed


def main(
    mooncake: Annotated[Path | None, typer.Option(help="Mooncake's conversation trace.")] = None,
    short: Annotated[bool, typer.Option(help="One burst of short prompts, for CI.")] = False,
    results: Path = RESULTS,
) -> None:
    if not asyncio.run(_run(_slice(mooncake) if mooncake else None, short, results / "two-traces")):
        sys.exit("error: a request failed, or warming did not keep the hot prefixes cached")


if __name__ == "__main__":
    run_command(lambda: typer.run(main))
