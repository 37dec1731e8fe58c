"""Chooses what to warm within a request budget and a token budget at once."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indexes = NDArray[np.int64]
Function = TypeVar("Function", bound=Callable[..., Any])

FIRST_BATCH = 1024
LEAST_SHARE = 1e-12


def _compiled(function: Function) -> Function:
    try:
        return cast(Function, numba.njit(cache=True, error_model="numpy")(function))
    except RuntimeError:  # No folder can be written, so every start compiles.
        return cast(Function, numba.njit(error_model="numpy")(function))


@_compiled
def _sink(ranks: Floats, order: Indexes, base: int, size: int, slot: int, rank: float, index: int) -> None:
    """Puts an entry into the heap at `base`, whose root is its worst: lowest rank, then highest index."""
    while 2 * slot + 1 < size:
        at = base + 2 * slot + 1
        if at + 1 < base + size:
            left, right = ranks[at], ranks[at + 1]
            at += (right < left) | ((right == left) & (order[at + 1] > order[at]))
        if ranks[at] > rank or (ranks[at] == rank and order[at] < index):
            break
        ranks[base + slot], order[base + slot] = ranks[at], order[at]
        slot = at - base
    ranks[base + slot], order[base + slot] = rank, index


@_compiled
def _sort(ranks: Floats, order: Indexes, base: int, size: int) -> None:
    """Heapsort, best first. NumPy's sorts would allocate."""
    for slot in range(size // 2 - 1, -1, -1):
        _sink(ranks, order, base, size, slot, ranks[base + slot], order[base + slot])
    for end in range(size - 1, 0, -1):
        rank, index = ranks[base + end], order[base + end]
        ranks[base + end], order[base + end] = ranks[base], order[base]
        _sink(ranks, order, base, end, 0, rank, index)


@_compiled
def _partition(ranks: Floats, order: Indexes, low: int, high: int, target: int) -> None:
    """Quickselect from `low` through `high`: leaves an entry at `target` with all better ones before it."""
    while low < high:
        pivot = low + (order[low] * 40503 + high * 7919) % (high - low + 1)
        rank, index = ranks[pivot], order[pivot]
        ranks[pivot], order[pivot] = ranks[high], order[high]
        split = low
        for at in range(low, high):  # It always swaps, as a branch here would be mispredicted half the time.
            other_rank, other = ranks[at], order[at]
            ranks[at], order[at] = ranks[split], order[split]
            ranks[split], order[split] = other_rank, other
            split += (other_rank > rank) | ((other_rank == rank) & (other < index))
        ranks[high], order[high] = ranks[split], order[split]
        ranks[split], order[split] = rank, index
        if split <= target:
            low = split + 1
        if split >= target:
            high = split - 1


@_compiled
def select(
    values: Floats, costs: Floats, requests: float, tokens: float, order: Indexes, ranks: Floats
) -> int:
    """Writes the chosen indexes to `order`, best first, and returns how many there are.

    A candidate takes one request and `costs[i]` tokens. Its rank is its value over the larger of the
    shares that it takes of the two budgets; ties go to the lower index. Candidates are taken in that
    order while they fit. `order` and the scratch array `ranks` are at least as long as `values`.
    """
    count = len(values)
    if not (requests >= 1 and tokens >= 0):
        return 0
    wanted = int(min(requests, count))
    per_token = 1 / tokens if 0 < tokens < math.inf else 0.0
    per_request = 1.0 if per_token == 0 else 1 / requests if requests < count else LEAST_SHARE
    tokens = min(tokens, 1e300)  # So that an infinite cost never fits.
    chosen, batch = 0, wanted if requests < count else min(count, FIRST_BATCH)
    last_rank, last_index = math.inf, -1
    # Each pass sorts only the next best batch. It takes another only if that left room in the budgets.
    while chosen < wanted:
        base, size, bar = chosen, 0, 0.0
        for index in range(count):
            value, cost = values[index], costs[index]
            share = max(per_request, cost * per_token)
            if not value > bar * share:
                continue
            rank = value / share
            if not 0 <= cost <= tokens or rank > last_rank or (rank == last_rank and index <= last_index):
                continue
            ranks[base + size], order[base + size] = rank, index
            size += 1
            if size == 2 * batch:
                _partition(ranks, order, base, base + size - 1, base + batch - 1)
                size, bar = batch, ranks[base + batch - 1] * (1 - 1e-12)
        if size > batch:
            _partition(ranks, order, base, base + size - 1, base + batch - 1)
            size = batch
        if size == 0:
            break
        _sort(ranks, order, base, size)
        last_rank, last_index = ranks[base + size - 1], order[base + size - 1]
        for slot in range(base, base + size):
            if chosen < wanted and costs[order[slot]] <= tokens:
                tokens -= costs[order[slot]]
                order[chosen] = order[slot]
                chosen += 1
        if size < batch or base + size == count:
            break
        batch = min(batch * 8, count)
    return chosen


def choose(values: Sequence[float], costs: Sequence[float], requests: float, tokens: float) -> list[int]:
    """`select`, for callers that hold lists."""
    order = np.empty(len(values), np.int64)
    arrays = np.array(values, np.float64), np.array(costs, np.float64)
    count = select(*arrays, float(requests), float(tokens), order, np.empty(len(values)))
    return cast(list[int], order[:count].tolist())


def compile_kernels() -> None:
    """Compiles the kernel or loads it from disk, so that no later call pays for that."""
    choose([1.0], [1.0], 1, 1)
