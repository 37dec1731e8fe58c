"""Compares warmgate's routing with smg's, over real sockets on simulated replicas.

bench/engines/setup.sh smg && python -m bench.engines.routers conversation_trace.jsonl
"""

import asyncio
import os
import subprocess
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path

import msgspec
import typer

from bench.engines.launch import TOOLS
from gateway.errors import BadInput, run_command
from loadgen.provider.settings import Settings
from loadgen.replay.options import Options
from loadgen.replay.processes import fetch, free_port, run_provider
from loadgen.replay.run import run_replay
from loadgen.reports import Report, emit
from loadgen.traces import Trace, read_trace

REPLICAS, CACHE_TOKENS, PREFILL_RATE = 8, 1_000_000, 6_000
SCALE = 0.25
"""Prompts, caches and the prefill rate all shrink by this, which keeps the queues and spares the CPU."""
SMG_FLAGS = {"smg": [], "smg, early spill": ["--balance-abs-threshold", "1"]}


@asynccontextmanager
async def _smg(workers: list[str], flags: list[str], folder: Path) -> AsyncIterator[str]:
    port = free_port()
    arguments = (
        f"launch --policy cache_aware --log-level warn --disable-tokenizer-autoload --host 127.0.0.1"
        f" --port {port} --prometheus-host 127.0.0.1 --prometheus-port {free_port()} --worker-urls"
    )
    with (folder / "smg.log").open("wb") as log:
        command = [str(TOOLS / "smg/bin/smg"), *arguments.split(), *workers, *flags]
        process = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        url, healthy = f"http://127.0.0.1:{port}", 0
        async with asyncio.timeout(120):
            while healthy < len(workers):
                await asyncio.sleep(0.5)
                with suppress(OSError):
                    healthy = (await fetch(f"{url}/workers") or b"").count(b'"is_healthy":true')
        yield url
    finally:
        process.kill()
        process.wait()


async def _arm(trace: Trace, router: str, speed: float) -> Report:
    """Every router gets new replicas."""
    settings = Settings(
        dialect="engine",
        cache_tokens=int(CACHE_TOKENS * SCALE),
        prefill_rate=PREFILL_RATE * SCALE,
        time_scale=speed,
        log_size=1,
    )
    options = Options(
        kind="vllm", model="simulated", speed=speed, scale=SCALE, max_output=1, client="aiohttp", label=router
    )
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        urls = [
            (await stack.enter_async_context(run_provider(settings, folder))).url for _ in range(REPLICAS)
        ]
        if router in SMG_FLAGS:
            options = replace(
                options, target=await stack.enter_async_context(_smg(urls, SMG_FLAGS[router], folder))
            )
        else:
            options = replace(options, upstreams=urls, policies=["demand-only"])
        return (await run_replay(trace, options)).report


def main(mooncake: Path, rows: int = 3_000, speed: float = 8.0) -> None:
    if not (TOOLS / "done/smg").exists():
        raise BadInput("smg is not installed: run bench/engines/setup.sh smg")
    trace = read_trace(mooncake)
    trace = msgspec.structs.replace(trace, requests=trace.requests[:rows])
    reports = [asyncio.run(_arm(trace, router, speed)) for router in ("warmgate", *SMG_FLAGS)]
    arms = [arm for report in reports for arm in report.arms]
    notes = [*dict.fromkeys(note for report in reports for note in report.notes)]
    notes.append(f"Load average {os.getloadavg()[1]:.1f}.")
    quickest = min(arms, key=lambda arm: arm.time_to_first_token.mean if arm.time_to_first_token else 1e9)
    verdict = f"The lowest mean time to first token was that of {quickest.label}."
    emit(Report(evidence="simulated", arms=arms, notes=notes, verdict=verdict))


if __name__ == "__main__":
    run_command(lambda: typer.run(main))
