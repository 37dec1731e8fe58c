"""What must hold in the runs of one engine, whichever policy came out ahead."""

from collections.abc import Iterator, Sequence

from bench.engines.contract import BASELINE, CONTROL, PLANNED
from bench.engines.run import Run
from bench.engines.traffic import UNKNOWN


def faults(runs: Sequence[Run]) -> list[str]:
    found = [f"{run.arm.name}, repeat {run.repeat + 1}: {fault}" for run in runs for fault in _of_run(run)]
    for counter in runs[0].tier_counters if runs else ():
        if sum(run.tier_counters[counter] for run in runs) <= 0:
            found.append(f"{runs[0].arm.label}: no bytes went through the tier: {counter} did not rise")
    return found


def _of_run(run: Run) -> Iterator[str]:
    policy, figures, warmed = run.arm.policy, run.figures, set(run.figures.warmed)
    if run.arm.failures:
        yield f"{run.arm.failures} requests failed"
    if figures.requests != run.arm.requests:
        yield f"{run.arm.requests} real requests were sent, and the limiter saw {figures.requests}"
    if figures.uncounted:
        yield f"{figures.uncounted} replies had no cached count"
    if UNKNOWN in warmed:
        yield "a warm matched no prompt of the traffic"
    if protected := warmed & set(run.contract.protected):
        yield f"a protected prefix was warmed: {', '.join(sorted(protected))}"
    if policy == BASELINE and warmed:
        yield "it sent warms"
    if policy == PLANNED and warmed != set(run.contract.chosen):
        yield f"it warmed {sorted(warmed)}, and the planner chose {sorted(run.contract.chosen)}"
    if policy != CONTROL and figures.violations:
        yield f"{figures.violations} requests were over a limit"
    if policy == CONTROL and not figures.violations:
        yield "the control drew no violation, so the budgets were not put to the test"
