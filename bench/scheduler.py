"""Times the scheduler beside heapq and NumPy: `python -m bench.scheduler`.

Each picks the best candidates by value, in order. Inputs are prepared in the form that suits each, outside
the timing. Rounds are interleaved and the fastest is kept, since the machine may be shared.
"""

import heapq
import math
import time
from collections.abc import Callable
from functools import partial

import numba
import numpy as np

from policies.scheduler import Floats, Indexes, choose, select

CASES = ((6, 2), (1_000, 10), (100_000, 100), (1_000_000, 100), (1_000_000, 10_000))
"""Candidates, and how many of them the budget has room for."""
ROUNDS = 15
ROUND_SECONDS = 0.01
PLAN_VALUES = [64_000.0, 25_000.0, 3_600.0, 3_000.0, 0.0, 0.0]
PLAN_COSTS = [1_000.0] * 6


def fastest(*calls: Callable[[], object]) -> list[float]:
    def seconds_each(call: Callable[[], object], repeats: int) -> float:
        start = time.thread_time()
        for _ in range(repeats):
            call()
        return (time.thread_time() - start) / repeats

    repeats = [math.ceil(ROUND_SECONDS / max(seconds_each(call, 2), 1e-7)) for call in calls]
    rounds = [list(map(seconds_each, calls, repeats)) for _ in range(ROUNDS)]
    return [min(times) for times in zip(*rounds, strict=True)]


def with_numpy(values: Floats, keep: int) -> Indexes:
    best = np.argpartition(values, -keep)[-keep:]
    return best[np.argsort(values[best])[::-1]]


def compare(count: int, keep: int) -> str:
    values = np.random.default_rng(count).lognormal(8, 2, count)
    costs, order, ranks = np.full(count, 1000.0), np.empty(count, np.int64), np.empty(count)
    ours = partial(select, values, costs, float(keep), 1000.0 * keep, order, ranks)
    numpy = partial(with_numpy, values, keep)
    heap = partial(heapq.nlargest, keep, range(count), key=values.tolist().__getitem__)
    if not order[: ours()].tolist() == numpy().tolist() == heap():
        raise SystemExit(f"the three disagree on {count:,} candidates")
    own, *others = fastest(ours, numpy, heap)
    cells = [f"{seconds * 1e6:,.1f} ({seconds / own:.1f} x)" for seconds in others]
    return f"| {count:,} | {keep:,} | {own * 1e6:,.1f} | {' | '.join(cells)} |"


def plan_repeatedly(values: Floats, costs: Floats, order: Indexes, ranks: Floats, times: int) -> int:
    chosen = 0
    for turn in range(times):
        values[3] = turn  # A changing input, so that the compiler cannot hoist the call.
        chosen += select(values, costs, 2.0, 10_000.0, order, ranks)
    return chosen


def six_candidates() -> str:
    values, costs, order, ranks = (
        np.array(PLAN_VALUES),
        np.array(PLAN_COSTS),
        np.empty(6, np.int64),
        np.empty(6),
    )
    repeated: Callable[..., object] = numba.njit(plan_repeatedly)
    inside = partial(repeated, values, costs, order, ranks, 1000)
    inside()
    compiled, arrays, lists = fastest(
        inside,
        partial(select, values, costs, 2.0, 10_000.0, order, ranks),
        partial(choose, PLAN_VALUES, PLAN_COSTS, 2, 10_000),
    )
    return (
        f"The six-candidate plan takes {compiled * 1e6:.0f} ns inside compiled code, {arrays * 1e9:.0f} ns"
        f" called from Python with arrays, and {lists * 1e9:,.0f} ns with lists."
    )


def main() -> None:
    print("| candidates | kept | kernel, µs | NumPy, µs | heapq, µs |\n| ---: | ---: | ---: | ---: | ---: |")
    for count, keep in CASES:
        print(compare(count, keep), flush=True)
    print("\n" + six_candidates())


if __name__ == "__main__":
    main()
