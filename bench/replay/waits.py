"""Do warms make real requests wait? Replays a trace under a token limit set from its busiest minute."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer
import uvloop
from rich.console import Console
from rich.table import Table

from loadgen.replay.configure import MINUTE, busiest
from loadgen.replay.options import Options
from loadgen.replay.run import run_replay
from loadgen.traces import read_trace

TOLERANCE = 0.05
TOLERANCE_SECONDS = 0.05


def main(
    trace: Path,
    room: Annotated[list[float], typer.Option(help="The limit, as a multiple of the busiest minute.")],
    policy: str = "fixed,learned",
    speed: float = 20,
    cache_ttl: float = 300,
) -> None:
    """A wait runs from when a request was due until the provider had it. Exits 1 if warming adds too much."""
    rows = read_trace(trace)
    peak = busiest(rows.requests, [row.input_tokens + row.output_tokens for row in rows.requests], MINUTE)
    table = Table("TPM", "policy", "warms", "failed", "refused", "p50 wait", "p99 wait", "within bounds")
    passed = True
    for tpm in (round(peak * multiple) for multiple in room):
        options = Options(
            policies=["demand-only", *policy.split(",")], speed=speed, cache_ttl=cache_ttl, tpm=tpm
        )
        bound = None
        for run in uvloop.run(run_replay(rows, options)).runs:
            p50, p99 = np.percentile([each.wait for each in run.results if each.wait is not None], [50, 99])
            bound = bound or p99 + max(p99 * TOLERANCE, TOLERANCE_SECONDS)
            within = p99 <= bound and not run.arm.failures
            passed &= within
            counts = (f"{count:,}" for count in (run.arm.warms, run.arm.failures, run.arm.quota_violations))
            waits = (f"{seconds * 1000:,.0f} ms" for seconds in (p50, p99))
            table.add_row(f"{tpm:,}", run.arm.policy, *counts, *waits, "yes" if within else "no")
    Console(width=120).print(table, f"Waits are in real time, at {speed:g} times the trace's speed.")
    raise typer.Exit(int(not passed))


if __name__ == "__main__":
    typer.run(main)
