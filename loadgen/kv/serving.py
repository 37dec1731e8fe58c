"""The timed workload, and the figures of one engine run."""

from collections import Counter
from typing import Any

import numpy as np

from loadgen.kv.corpus import Corpus
from loadgen.kv.engine import Engine, Request
from loadgen.kv.machine import read_joules
from loadgen.kv.manifest import Setup

COUNTED = (
    "preemptions",
    "recomputed_tokens",
    "ranking_refreshes",
    "page_grants",
    "page_fallbacks",
    "twin_swaps",
    "malformed_telemetry",
    "peak_queue",
)


def workload(setup: Setup, corpus: Corpus, round_number: int) -> list[Request]:
    """Requests that arrive together, share an eighth of their prompt, and mostly stop short of max_tokens."""
    longest = setup.output_tokens * 3 // 2
    lengths = np.linspace(longest, setup.output_tokens // 2, setup.requests).astype(int)
    np.random.default_rng(setup.seed).shuffle(lengths)
    first = round_number * setup.requests
    prompts = [corpus.passage(first + index, setup.prompt_tokens) for index in range(setup.requests)]
    shared = prompts[0][: setup.prompt_tokens // 8]
    return [
        Request(shared + prompt[len(shared) :], int(length), longest)
        for prompt, length in zip(prompts, lengths, strict=True)
    ]


def _percentiles(name: str, seconds: list[float]) -> dict[str, float | None]:
    return {f"{name}p{p}_seconds": float(np.percentile(seconds, p)) if seconds else None for p in (50, 99)}


def measure(engine: Engine, requests: list[Request]) -> dict[str, Any]:
    setup, store = engine.setup, engine.store
    joules_before, started = read_joules(setup), engine.clock()
    jobs = engine.serve(requests)
    seconds, joules_after = engine.clock() - started, read_joules(setup)
    # A counter that went backwards has wrapped.
    joules = joules_after - joules_before if joules_before and joules_after else -1
    completed = [job for job in jobs if job.outcome == "completed"]
    waits = [np.diff([job.arrived, *job.token_times]).tolist() for job in jobs if job.token_times]
    outcomes = Counter(job.outcome for job in jobs)
    tokens = sum(len(job.output) for job in completed)
    cost = 1e6 * seconds / tokens if tokens else None
    return {
        "requests": len(jobs),
        "outcomes": dict(outcomes),
        "failures": len(jobs) - len(completed),
        "ooms": outcomes["out of memory"],
        "starved": sum(max(gaps) > setup.starvation_seconds for gaps in waits),
        "longest_wait_seconds": max(map(max, waits), default=None),
        "seconds": seconds,
        "output_tokens": tokens,
        "tokens_per_second": tokens / seconds if tokens else None,
        **_percentiles("", [job.token_times[-1] - job.arrived for job in completed]),
        **_percentiles("first_token_", [gaps[0] for gaps in waits]),
        **_percentiles("inter_token_", [gap for gaps in waits for gap in gaps[1:]]),
        "pool_bytes": store.pool.size * store.page_bytes,
        "peak_kv_bytes": store.pool.peak * store.page_bytes,
        "peak_held_bytes": round(engine.peak_held_tokens * store.model.token_bytes),
        "peak_nominal_bytes": round(engine.peak_nominal_tokens * store.model.token_bytes),
        "leaked_pages": store.pool.in_use,
        "hit_rate": engine.counts["reused_tokens"] / max(1, engine.counts["prompt_tokens"]),
        "evicted_tokens": engine.evicted,
        "page_acquisitions": store.pool.acquisitions,
        **{name: engine.counts[name] for name in COUNTED},
        "policy_seconds": engine.seconds["policy"],
        "scheduler_seconds": seconds - sum(engine.seconds.values()),
        "energy_joules": joules if joules >= 0 else None,
        "device_seconds_per_million_tokens": cost,
        "usd_per_million_tokens": cost * setup.price_per_hour / 3600
        if cost and setup.price_per_hour
        else None,
    }
