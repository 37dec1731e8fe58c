"""Do warms make real requests wait? Replays a trace under a token limit set from its busiest minute."""

import asyncio
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import typer
import uvloop
from rich.console import Console
from rich.table import Table

from loadgen.replay.configure import MINUTE, busiest
from loadgen.replay.options import Options
from loadgen.replay.run import run_replay
from loadgen.reports import Arm
from loadgen.simulate._marking import Placed
from loadgen.simulate.budgets import Limits
from loadgen.simulate.run import Simulation
from loadgen.simulate.workload import Arrival, Overrides, arrivals
from loadgen.traces import Trace, read_trace
from policies.warmer import Settings, Warmer

TOLERANCE = 0.05
TOLERANCE_SECONDS = 0.05


class Waits(NamedTuple):
    arm: Arm
    seconds: list[float]


class _TimedRun(Simulation):
    waits: list[float]

    def _send(self, arrival: Arrival, placed: Placed | None, now: float) -> None:
        self.waits.append(now - arrival.row.at)
        super()._send(arrival, placed, now)


def main(
    trace: Path,
    room: Annotated[list[float], typer.Option(help="The limit, as a multiple of the busiest minute.")],
    policy: str = "fixed,learned",
    speed: float = 4,
    virtual: Annotated[bool, typer.Option(help="Use the simulator's clock, which has no noise.")] = False,
) -> None:
    """A wait runs from when a request was due until the provider had it. Exits 1 if warming adds too much."""
    rows = read_trace(trace)
    peak = busiest(rows.requests, [row.input_tokens + row.output_tokens for row in rows.requests], MINUTE)
    arms = [
        (round(peak * multiple), name) for multiple in room for name in ("demand-only", *policy.split(","))
    ]
    measured = [_simulate(rows, *arm) for arm in arms] if virtual else uvloop.run(_replay(rows, arms, speed))
    table = Table("TPM", "policy", "warms", "failed", "refused", "p50 wait", "p99 wait", "within bounds")
    bounds: dict[int, float] = {}
    passed = True
    for (tpm, name), (arm, seconds) in zip(arms, measured, strict=True):
        p50, p99 = np.percentile(seconds, [50, 99])
        bound = bounds.setdefault(tpm, p99 + max(p99 * TOLERANCE, TOLERANCE_SECONDS))
        within = p99 <= bound and not arm.failures
        passed &= within
        counts = (f"{count:,}" for count in (arm.warms, arm.failures, arm.quota_violations))
        table.add_row(f"{tpm:,}", name, *counts, f"{p50:.3f} s", f"{p99:.3f} s", "yes" if within else "no")
    clock = "the trace's time" if virtual else f"real time, at {speed:g} times the trace's speed"
    Console(width=120).print(table, f"Waits are in {clock}.")
    raise typer.Exit(int(not passed))


def _simulate(trace: Trace, tpm: int, policy: str) -> Waits:
    run = _TimedRun(policy, Warmer(Settings(policy)), Limits(tpm=tpm), minimums=False)
    run.waits = []
    return Waits(run.play(arrivals(trace, Overrides()), complete=trace.complete), run.waits)


async def _replay(trace: Trace, arms: list[tuple[int, str]], speed: float) -> list[Waits]:
    """The arms run together, so that other work on the machine slows them alike."""
    options = [Options(policies=[policy], speed=speed, tpm=tpm, client="aiohttp") for tpm, policy in arms]
    replays = await asyncio.gather(*(run_replay(trace, each) for each in options))
    runs = [replay.runs[0] for replay in replays]
    return [Waits(run.arm, [each.wait for each in run.results if each.wait is not None]) for run in runs]


if __name__ == "__main__":
    typer.run(main)
