"""Does `replay` bill what `simulate` predicts, and does a recording simulate to what it measured?"""

import tempfile
from pathlib import Path

import typer
import uvloop
from rich.console import Console
from rich.table import Table

from loadgen.replay.cli import first_requests
from loadgen.replay.options import Options
from loadgen.replay.run import run_replay
from loadgen.reports import Arm
from loadgen.simulate.arms import Conditions, simulate_arm
from loadgen.simulate.workload import Overrides
from loadgen.traces import read_trace

TOLERANCE = 0.02
CHAT_POLICIES = ("demand-only", "ranked", "fixed", "learned")


def main(trace: Path, limit: int = 1000, speed: float = 10, cache_ttl: float = 60) -> None:
    """Exits 1 if any cost differs by more than 2%."""
    rows = first_requests(read_trace(trace), limit)
    with tempfile.TemporaryDirectory() as folder:
        record = Path(folder, "recording.jsonl")
        chat = Options(policies=CHAT_POLICIES, speed=speed, cache_ttl=cache_ttl, record=record)
        # Only the Messages API has a longer TTL to buy for an unknown model.
        messages = Options(policies=["long-ttl"], kind="anthropic", speed=speed, cache_ttl=cache_ttl)
        live = [
            arm for options in (chat, messages) for arm in uvloop.run(run_replay(rows, options)).report.arms
        ]
        recording = read_trace(record)

    table = Table(
        "policy", "replayed cost", "warms", "failed", "simulated", "demand-only's recording, simulated"
    )
    differences = []
    for arm in live:
        simulated = [simulate_arm(rows, arm.policy, Conditions(Overrides(ttl=cache_ttl)))]
        if arm.policy in CHAT_POLICIES:
            simulated.append(simulate_arm(recording, arm.policy, Conditions()))
        differences += [_difference(other, arm) for other in simulated]
        cells = [f"{_difference(other, arm):+.2%}, {other.warms:,} warms" for other in simulated]
        table.add_row(arm.policy, f"{arm.cost:,.0f}", f"{arm.warms:,}", f"{arm.failures:,}", *cells)
    Console(width=120).print(table)
    raise typer.Exit(int(max(map(abs, differences)) > TOLERANCE))


def _difference(simulated: Arm, live: Arm) -> float:
    assert simulated.cost and live.cost
    return simulated.cost / live.cost - 1


if __name__ == "__main__":
    typer.run(main)
