"""Do warms make real requests wait? Replays a trace under a token limit set from its busiest minute."""

import asyncio
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
import uvloop
from rich.console import Console
from rich.table import Table

from loadgen.replay.arm import ArmRun
from loadgen.replay.configure import MINUTE, busiest
from loadgen.replay.options import Options
from loadgen.replay.run import run_replay
from loadgen.traces import Trace, read_trace

TOLERANCE = 0.05
TOLERANCE_SECONDS = 0.05


def main(
    trace: Path,
    room: Annotated[list[float], typer.Option(help="The limit, as a multiple of the busiest minute.")],
    policy: str = "fixed,learned",
    speed: float = 6,
) -> None:
    """A wait runs from when a request was due until the provider had it. Exits 1 if warming adds too much."""
    rows = read_trace(trace)
    peak = busiest(rows.requests, [row.input_tokens + row.output_tokens for row in rows.requests], MINUTE)
    arms = [
        Options(policies=[name], speed=speed, tpm=round(peak * multiple), client="aiohttp")
        for multiple in room
        for name in ("demand-only", *policy.split(","))
    ]
    table = Table(
        "TPM", "policy", "warms", "failed", "refused", "p50 wait", "p99 wait", "p99 lag", "within bounds"
    )
    bounds: dict[int | None, float] = {}
    passed = True
    for options, run in zip(arms, uvloop.run(_side_by_side(rows, arms)), strict=True):
        p50, p99 = np.percentile([each.wait for each in run.results if each.wait is not None], [50, 99])
        lag = np.percentile([each.lag for each in run.results], 99)
        bound = bounds.setdefault(options.tpm, p99 + max(p99 * TOLERANCE, TOLERANCE_SECONDS))
        within = p99 <= bound and not run.arm.failures
        passed &= within
        counts = (f"{count:,}" for count in (run.arm.warms, run.arm.failures, run.arm.quota_violations))
        waits = (f"{seconds * 1000:,.0f} ms" for seconds in (p50, p99, lag))
        table.add_row(f"{options.tpm:,}", run.arm.policy, *counts, *waits, "yes" if within else "no")
    Console(width=120).print(table, f"Waits are in real time, at {speed:g} times the trace's speed.")
    raise typer.Exit(int(not passed))


async def _side_by_side(trace: Trace, arms: list[Options]) -> list[ArmRun]:
    """The arms run together, so that other work on the machine slows them alike."""
    replays = await asyncio.gather(*(run_replay(trace, options) for options in arms))
    return [replay.runs[0] for replay in replays]


if __name__ == "__main__":
    typer.run(main)
