"""The results as a page of Markdown, and in full as JSON."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import msgspec

from bench.engines.checks import faults
from bench.engines.contract import BASELINE, CONTROL, POLICIES, Contract
from bench.engines.handover import Handover
from bench.engines.run import Run
from bench.tables import markdown
from loadgen.reports import Arm

CHART_FILE = "engines.svg"
BUSY_CORES = 0.25


class Column(NamedTuple):
    """One engine's runs, and why any are missing."""

    label: str
    runs: Sequence[Run]
    why_missing: str

    def of(self, policy: str) -> list[Run]:
        return [run for run in self.runs if run.arm.policy == policy]


class Measure(NamedTuple):
    title: str
    read: Callable[[Run], float | None]

    def values(self, runs: Sequence[Run]) -> list[float]:
        return [value for run in runs if (value := self.read(run)) is not None]


def _first_token(run: Run) -> float | None:
    return 1000 * run.arm.time_to_first_token.mean if run.arm.time_to_first_token else None


COLD = Measure("cold tokens", lambda run: None if run.figures.uncounted else run.figures.cold_tokens)
PREFILL = Measure("total prefill", lambda run: None if run.figures.uncounted else run.figures.total_prefill)
FIRST_TOKEN = Measure("mean first token, ms", _first_token)
COSTS = COLD, PREFILL, FIRST_TOKEN
MEASURES = (
    COLD,
    PREFILL,
    Measure("useful warms", lambda run: run.figures.useful_warms),
    Measure("wasted warms", lambda run: run.figures.wasted_warms),
    Measure("cut off", lambda run: run.figures.cut_off_warms),
    Measure("violations", lambda run: run.figures.violations),
    FIRST_TOKEN,
)


def spread(values: Sequence[float], form: str = ",.0f") -> str:
    if not values:
        return "not measured"
    middle, low, high = (f"{pick(values):{form}}" for pick in (statistics.median, min, max))
    return middle if low == high else f"{middle} ({low} to {high})"


def evidence(columns: Sequence[Column]) -> str:
    return "simulated" if any(run.evidence != "real" for each in columns for run in each.runs) else "real"


def page(columns: Sequence[Column], contract: Contract, handover: Handover | str) -> str:
    """`handover` is the reason if it was not tried."""
    rows = [
        [column.label if policy == BASELINE else "", f"`{policy}`", str(len(runs))]
        + [spread(measure.values(runs)) for measure in MEASURES]
        for column in columns
        if column.runs
        for policy in POLICIES
        for runs in [column.of(policy)]
    ]
    parts = []
    if rows:
        header = [f"engine ({evidence(columns)})", "policy", "runs", *(each.title for each in MEASURES)]
        parts += [
            markdown(header, rows).rstrip(),
            f"![Cold tokens, total prefill and first token, by engine and policy]({CHART_FILE})",
            "Where warming lost to `demand-only` on the same traffic, by the median change:",
            _list([loss for column in columns for loss in losses(column)] or ["Nowhere in these runs."]),
        ]
    return "\n\n".join([*parts, _list(notes(columns, contract, handover))]) + "\n"


def as_json(columns: Sequence[Column], contract: Contract, handover: Handover | str) -> bytes:
    """`arms` has an entry a run, with the keys of a `loadgen replay` report and the run's own."""
    arms: list[object] = []
    for column in columns:
        for run in column.runs:
            own = msgspec.structs.asdict(run)
            del own["contract"], own["passages"]
            arms.append(msgspec.structs.asdict(own.pop("arm")) | own)
        if column.why_missing:
            arms.append(Arm(BASELINE, label=column.label, not_measured=column.why_missing))
    return msgspec.json.encode(
        {
            "version": 1,
            "evidence": evidence(columns),
            "contract": contract,
            "arms": arms,
            "losses": [loss for column in columns for loss in losses(column)],
            "faults": [fault for column in columns for fault in faults(column.runs)],
            "handover": {"not_measured": handover} if isinstance(handover, str) else handover,
            "notes": notes(columns, contract, handover),
        }
    )


def losses(column: Column) -> Iterator[str]:
    baseline = {run.repeat: run for run in column.of(BASELINE)}
    for policy in POLICIES[1:]:
        lost = []
        for measure in COSTS:
            pairs = [(run, baseline[run.repeat]) for run in column.of(policy) if run.repeat in baseline]
            values = [measure.values(pair) for pair in pairs]
            changes = [pair[0] / pair[1] - 1 for pair in values if len(pair) == 2 and pair[1]]
            if changes and statistics.median(changes) > 0:
                lost.append(f"{measure.title.partition(',')[0]} {spread(changes, '+.1%')}")
        if lost:
            yield f"{column.label}, `{policy}`: {'; '.join(lost)}."


def notes(columns: Sequence[Column], contract: Contract, handover: Handover | str) -> list[str]:
    found = [f"**Failed:** {fault}." for column in columns for fault in faults(column.runs)]
    for column in columns:
        if column.why_missing:
            state = "incomplete" if column.runs else "not measured"
            found.append(f"**{column.label}: {state}:** {column.why_missing}.")
    found.append(f"NIXL hand-over between two engines (real): {_handover(handover)}.")
    if runs := [run for column in columns for run in column.runs]:
        found += _conditions(runs, contract)
    return found + [_engine_note(column) for column in columns if column.runs]


def _conditions(runs: Sequence[Run], contract: Contract) -> list[str]:
    others = [run.machine.other_cores for run in runs]
    commits = ", ".join(sorted({run.machine.commit or "unknown" for run in runs}))
    warning = " **The machine was not idle, so the times are rough.**" if max(others) > BUSY_CORES else ""
    return [
        f"A run is {contract.minutes} minutes of traffic at {contract.speed:g} times its speed, with tokens"
        f" scaled by {contract.scale:g}: {spread([run.figures.requests for run in runs])} requests and"
        f" {spread([run.figures.input_tokens for run in runs])} input tokens, under {contract.rpm} RPM and"
        f" {contract.tpm:,} TPM. The planner chose {', '.join(contract.chosen) or 'nothing'}.",
        f"Other processes used {spread(others, '.2f')} of {runs[0].machine.cores} cores."
        f" Commit {commits}.{warning}",
    ]


def _engine_note(column: Column) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in column.runs[0].versions.items())
    control = spread([run.figures.violations for run in column.of(CONTROL)])
    note = f"{column.label} ({versions}). Violations with the budgets off: {control}."
    baseline = [run.figures for run in column.of(BASELINE)]
    if kept := [seconds for figures in baseline for seconds in figures.kept_after]:
        note += f" Unwarmed prefixes were found after up to {max(kept):.0f} idle seconds."
    if lost := [seconds for figures in baseline for seconds in figures.lost_after]:
        note += f" The soonest that one was lost was after {min(lost):.0f}."
    return note


def _handover(handover: Handover | str) -> str:
    if isinstance(handover, str):
        return f"**not measured:** {handover}"
    if handover.fault:
        return f"**it failed:** {handover.fault}"
    return (
        f"the second pulled {handover.pulled_tokens:,} of {handover.prompt_tokens:,} tokens"
        f" ({handover.pulled_bytes:,} bytes), and gave the first one's answer"
    )


def _list(items: Sequence[str]) -> str:
    return "\n".join(f"- {item}" for item in items)
