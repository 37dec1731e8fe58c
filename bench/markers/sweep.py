"""Each placement constant, lower and higher, on first halves only: `python -m bench.markers.sweep TRACES`."""

from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import typer
from msgspec.structs import replace

from bench.markers.traces import Case, agents, mooncake, transcripts
from gateway.errors import run_command
from loadgen.reports.verdict import bill_change
from loadgen.simulate.arms import simulate_arm
from policies.cache._markers import _lifetimes, _odds

WRITES = {"FIRST_CHANCE": (0.4, 0.8), "WEIGHT": (2, 8), "MEMORY": (50, 200)}
LIFETIMES = {
    "REFRESHES": (2, 4),
    "MARGIN_OVER_REFRESHES": (1.0, 1.6),
    "PATIENCE": (1.0, 1.5),
    "PRIOR_COST": (50_000, 800_000),
}


def sweep(module: ModuleType, values: dict[str, tuple[float, float]], cases: Sequence[Case]) -> None:
    bases = [simulate_arm(trace, "demand-only", replace(each, markers="keep")) for _, trace, each in cases]

    def row(title: str) -> None:
        arms = (simulate_arm(trace, "learned", conditions) for _, trace, conditions in cases)
        cells = (f"{bill_change(arm, base):+.2%}" for arm, base in zip(arms, bases, strict=True))
        print(f"| {title} | {' | '.join(cells)} |", flush=True)

    print(f"\n| constant | {' | '.join(name for name, _, _ in cases)} |\n| --- |{' ---: |' * len(cases)}")
    row("the defaults")
    for name, others in values.items():
        for value in others:
            title = f"`{name}` {value:,g}, not {getattr(module, name):,g}"
            with patch.object(module, name, value):
                row(title)


def main(traces: Path) -> None:
    _, sessions, with_one_offs, _ = agents(traces, "first")
    sweep(_odds, WRITES, [with_one_offs, *mooncake(traces, "first")])
    sweep(_lifetimes, LIFETIMES, [sessions, *transcripts(traces, "first")])


if __name__ == "__main__":
    run_command(lambda: typer.run(main))
