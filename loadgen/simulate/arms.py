"""Runs each policy on one trace."""

import sys
from collections.abc import Callable, Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from gateway.errors import BadInput
from loadgen.reports import Arm, Report, describe
from loadgen.reports.report import BASELINE
from loadgen.simulate._marking import has_no_markers, takes_markers
from loadgen.simulate._observed import calibrate
from loadgen.simulate.budgets import Limits
from loadgen.simulate.run import Simulation
from loadgen.simulate.workload import DEFAULT_TERMS, Arrival, Overrides, Workload, add_hints
from loadgen.traces import Trace, with_one_offs
from policies import warming
from policies.cache._markers import Mode
from policies.warmer import Settings, Warmer
from policies.warming import DEFAULT_POLICY, never_warms
from policies.warming.base import Policy
from policies.warming.oracle import Oracle

_CLASSES: dict[str, type[Policy]] = {**warming.POLICIES, "oracle": Oracle}
POLICIES = tuple(_CLASSES)


class Conditions(Struct, frozen=True):
    overrides: Overrides = Overrides()
    limits: Limits = Limits()
    hints: float = 0.0
    seed: int = 0
    markers: Mode = "keep"
    """For every arm but the baseline."""


def simulate_arm(trace: Trace, policy: str, conditions: Conditions) -> Arm:
    kind = _CLASSES.get(policy, Policy)  # An unknown name is refused by the warmer.
    workload: Iterable[Arrival] = Workload(trace, conditions.overrides, long_ttl=kind.buys_long_ttl)
    if kind.buys_long_ttl and not any(arrival.request.lane.terms.long_ttl for arrival in workload):
        return Arm(policy, not_measured=never_warms(policy, next(iter(workload)).request.lane.terms))
    if conditions.hints:
        workload = list(workload)
        add_hints(workload, conditions.hints, conditions.seed)
    if kind is Oracle:
        warmer = Warmer(Settings(), Oracle((arrival.row.at, arrival.request) for arrival in workload))
    else:
        warmer = Warmer(Settings(policy))
    minimums, markers = trace.format == "recording", conditions.markers
    run = Simulation(policy, warmer, conditions.limits, minimums=minimums, markers=markers)
    return replace(run.play(workload, complete=trace.complete), markers=markers)


def _reasons_not_to_warm(trace: Trace, policies: Sequence[str], overrides: Overrides) -> list[str]:
    seen = {(row.model, row.recorded.terms if row.recorded else DEFAULT_TERMS) for row in trace.requests}
    return sorted(
        {
            f"{policy} cannot warm {model or 'this traffic'}: {reason}."
            for model, terms in seen
            for policy in policies
            if not _CLASSES.get(policy, Policy).buys_long_ttl
            and (reason := never_warms(policy, overrides.apply(terms)))
        }
    )


def policies_named(given: list[str] | None, markers: str = "keep") -> list[str]:
    """The baseline comes first. With other markers, its policy can be asked for again."""
    names = [name.strip() for each in given or [DEFAULT_POLICY] for name in each.split(",") if name.strip()]
    for name in names or [""]:
        if name not in POLICIES:
            raise BadInput(f"--policy: unknown policy {name!r}; choose from {', '.join(POLICIES)}")
    return [BASELINE, *(name for name in dict.fromkeys(names) if name != BASELINE or markers != "keep")]


def policies_that_apply(trace: Trace, overrides: Overrides) -> list[str]:
    """All that a gateway can run, less any that needs a longer lifetime where none is sold."""
    seen = {row.recorded.terms if row.recorded else DEFAULT_TERMS for row in trace.requests}
    sells_long_ttl = any(overrides.apply(terms).long_ttl for terms in seen)
    names = [name for name, kind in warming.POLICIES.items() if sells_long_ttl or not kind.buys_long_ttl]
    return list(dict.fromkeys([BASELINE, DEFAULT_POLICY, *names]))


def modes_that_apply(trace: Trace) -> list[Mode]:
    """Those that would change some request's markers."""
    unmarked = {has_no_markers(row) for row in trace.requests if takes_markers(row)}
    modes: dict[Mode, bool] = {"add": True in unmarked, "manage": False in unmarked}
    return [mode for mode, applies in modes.items() if applies]


def _without_engines(trace: Trace) -> Trace:
    kept = [request for request in trace.requests if not request.recorded or request.recorded.terms.ttl]
    if not kept:
        raise BadInput(f"{trace.name}: recorded on an engine, which has no TTL or bill; give --replicas N")
    if left_out := len(trace.requests) - len(kept):
        note = f"{left_out:,} requests went to engines, which have no bill, and are left out; see --replicas."
        return replace(trace, requests=kept, notes=[*trace.notes, note])
    return trace


def _announce(policy: str) -> None:
    if sys.stderr.isatty():
        print(f"Simulating {policy}", file=sys.stderr)


def simulate_provider(
    trace: Trace,
    policies: list[str],
    conditions: Conditions,
    one_offs: int,
    on_arm: Callable[[str], None] = _announce,
    more: Sequence[tuple[str, Mode]] = (),
) -> Report:
    """The first policy is the baseline. `more` are further arms, each with markers of its own."""
    trace = _without_engines(trace)
    calibration = calibrate(trace)
    trace = with_one_offs(trace, one_offs, conditions.seed)
    notes = [*trace.notes, *_reasons_not_to_warm(trace, policies, conditions.overrides)]
    if any(request.logged for request in trace.requests):
        notes.append(
            "The simulation keeps the log's hits and misses, but for those that a policy would change."
        )
    if conditions.hints:
        notes.append(
            f"{conditions.hints:.0%} of conversations report their end with their last request."
            " That is an upper bound, since people leave sessions open."
        )
    arms = []
    plan = [(name, conditions.markers if index else "keep") for index, name in enumerate(policies)]
    for name, markers in (*plan, *more):
        on_arm(Arm(name, markers=markers).name)
        arms.append(simulate_arm(trace, name, replace(conditions, markers=markers)))
    first = trace.requests[0].recorded
    ttl = conditions.overrides.apply(first.terms if first else DEFAULT_TERMS).ttl
    limits = conditions.limits
    setting = describe(trace, cache_ttl=ttl, rpm=limits.rpm, tpm=limits.tpm)
    return Report(evidence="simulated", arms=arms, setting=setting, calibration=calibration, notes=notes)
