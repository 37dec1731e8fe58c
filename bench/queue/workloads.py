"""Traffic for a real engine that caches 2,560 tokens and prefills some 200 a second, times `pace`."""

import random
from typing import NamedTuple

from bench.queue.sessions import part_of
from loadgen.traces import Trace, TraceRequest

HOT_PREFIXES = 2


class Workload(NamedTuple):
    trace: Trace
    max_output: int
    scale: float = 1.0
    speed: float = 1.0


def _generated(requests: list[TraceRequest], max_output: int) -> Workload:
    in_order = sorted(requests, key=lambda request: request.at)
    return Workload(Trace("generated", "generated", in_order, False), max_output)


def _one_off(at: float, name: int, tokens: int, client: str | None = None) -> TraceRequest:
    return TraceRequest(at, tokens, 4, [name], [tokens], 1, thread=(client, "") if client else None)


def _question(at: float, name: int, prefix: int, tokens: int, client: str | None = None) -> TraceRequest:
    """Under a system prompt of so many `tokens`."""
    chain, sizes = [-1 - prefix, name], [tokens, tokens + 8]
    return TraceRequest(at, sizes[-1], 4, chain, sizes, 2, thread=(client, "") if client else None)


def primer() -> Workload:
    """A gateway holds nothing back until it has timed a prefill."""
    return _generated([_one_off(0.0, 0, 128)], 1)


def sessions(whole: Trace, seed: int, smoke: bool, pace: int = 1, turns: int = 12) -> Workload:
    """Their histories add up to two or three times the cache.

    At this scale a history is prefilled about four times as fast as on a GPU, so the clock is too.
    """
    count, turns = (2, 2) if smoke else (12, turns)
    trace = part_of(
        whole, sessions=count, turns=turns, largest=100_000, longest_pause=20, spacing=8, seed=seed
    )
    return Workload(trace, 2, scale=1 / 128, speed=4 * pace)


def openings(whole: Trace, seed: int, smoke: bool, pace: int = 1) -> Workload:
    """Sessions that end early, so that more of their prefill is new text, which no order can save."""
    return sessions(whole, seed, smoke, pace, turns=6)


def long_prompts(_: Trace, seed: int, smoke: bool, pace: int = 1) -> Workload:
    """`pace` questions a second on two cached prefixes, and two one-off prompts of 1,400 tokens."""
    # A gateway learns over two minutes how often cached requests come, so a quicker run is no shorter.
    seconds = 30 if smoke else 55 * pace
    starts = (22,) if smoke else (seconds - 35, seconds - 15)
    draw = random.Random(seed)
    questions = [_question(float(at), at, at % HOT_PREFIXES, 128) for at in range(seconds)]
    one_offs = [_one_off(at + draw.random(), 1000 + at, 1400) for at in starts]
    return _generated([*questions, *one_offs], 1)._replace(speed=pace)


def short_requests(_: Trace, seed: int, smoke: bool, pace: int = 1) -> Workload:
    """32 clients, each of which sends its next unrelated request as soon as it has a reply."""
    draw = random.Random(seed)
    count = 8 if smoke else 96 * pace
    return _generated([_one_off(0.0, n, draw.randrange(8, 40), f"{n % 32}") for n in range(count)], 4)


def hot_questions(rounds: range) -> Workload:
    """One after another, on each of the hot prefixes in turn."""
    numbers = range(rounds.start * HOT_PREFIXES, rounds.stop * HOT_PREFIXES)
    return _generated([_question(0.0, n, n % HOT_PREFIXES, 256, "client") for n in numbers], 1)
