"""Runs each policy on one trace, and checks the model against what a recording observed."""

from collections.abc import Sequence

from msgspec import Struct

from loadgen.reports import Arm, Calibration
from loadgen.simulate.budgets import Limits
from loadgen.simulate.caches import ProviderCache
from loadgen.simulate.run import Run
from loadgen.simulate.workload import Overrides, add_hints, arrivals
from loadgen.traces import Trace
from policies.events import Usage
from policies.warmer import Settings, Warmer
from policies.warming import never_warms
from policies.warming.oracle import Oracle


class Conditions(Struct, frozen=True):
    overrides: Overrides = Overrides()
    limits: Limits = Limits()
    hints: float = 0.0
    seed: int = 0


def simulate_arm(trace: Trace, policy: str, conditions: Conditions) -> Arm:
    workload = arrivals(trace, conditions.overrides, long_ttl=policy == "long-ttl")
    if policy == "long-ttl" and not any(arrival.request.lane.terms.long_ttl for arrival in workload):
        return Arm(policy, not_measured=never_warms(policy, workload[0].request.lane.terms))
    if conditions.hints:
        add_hints(workload, conditions.hints, conditions.seed)
    if policy == "oracle":
        warmer = Warmer(Settings(), Oracle((arrival.row.at, arrival.request) for arrival in workload))
    else:
        warmer = Warmer(Settings(policy))
    run = Run(policy, warmer, conditions.limits, minimums=trace.format == "recording")
    return run.play(workload, complete=trace.complete)


def reasons_not_to_warm(trace: Trace, policies: Sequence[str], overrides: Overrides) -> list[str]:
    lanes = {arrival.request.lane for arrival in arrivals(trace, overrides)}
    return sorted(
        {
            f"{policy} cannot warm {lane.model or 'this traffic'}: {reason}."
            for lane in lanes
            for policy in policies
            if policy != "long-ttl" and (reason := never_warms(policy, lane.terms))
        }
    )


def calibrate(trace: Trace) -> Calibration | None:
    """Bills a recording's real requests in the model, with the warms that the gateway really sent."""
    real = [request.recorded for request in trace.requests if request.recorded]
    if not real:
        return None
    cache = ProviderCache(minimums=True)
    simulated = observed = unchecked = 0.0
    for row in sorted(real + trace.recorded_warms, key=lambda row: row.at):
        if row.terms.ttl is None:
            continue
        usage = cache.use(row.terms, row.chain, row.tokens, row.markers, row.input_tokens, row.at)
        if row.warm:
            continue
        if row.read_tokens is None:
            unchecked += usage.cost(row.terms)
        else:
            simulated += usage.cost(row.terms)
            observed += Usage(row.input_tokens, 0, row.read_tokens, row.write_tokens).cost(row.terms)
    # A missing count is unknown, so only requests with one are compared. They must be most of the bill.
    return (
        Calibration(simulated, observed)
        if simulated > unchecked
        else Calibration(simulated + unchecked, None)
    )
