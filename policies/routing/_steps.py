"""Sends a long cold prompt as ever longer leading parts, so that cached requests can pass between them."""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from policies.events import Usage

_FEWEST_TOKENS = 128
_LAST_PART = 1.5
"""What is left goes whole once it is no more than this many steps."""
_MEMORY_SECONDS = 120.0
_MEMORY_FIRST_BYTES = 256
_FEWEST_ROUND_TRIPS = 2
"""A step lasts this many times as long as a round trip, so that half of it is prefill."""
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 10.0, 3600.0


class Cut(NamedTuple):
    """A prompt's first `tokens` tokens: so many links, with only `part` of the last."""

    tokens: int
    links: int
    part: float


def cut_at(sizes: Sequence[int], tokens: int) -> Cut:
    """`sizes` has the tokens up to and including each link."""
    links = bisect_left(sizes, tokens) + 1
    before = sizes[links - 2] if links > 1 else 0
    return Cut(tokens, links, (tokens - before) / (sizes[links - 1] - before))


def without_steps(usage: Usage, stepped: int) -> Usage:
    """A request reads the tokens that its own steps prefilled, but they were no hits."""
    if not (stepped and usage.read_tokens):
        return usage
    cold = min(stepped, usage.read_tokens)
    written = None if usage.write_tokens is None else usage.write_tokens + cold
    return replace(usage, read_tokens=usage.read_tokens - cold, write_tokens=written)


class Stepper:
    """Says whether steps pay on one replica.

    Each costs the engine a round trip, so they are used only while some cached request is expected to
    arrive during the rest of the prefill. They pause if one is not read by the next.
    """

    def __init__(self) -> None:
        self._cached_arrivals = 0.0
        self._counted_at = -math.inf
        self._failures = 0
        self._paused_until = -math.inf
        self._last_rate = 0.0
        self._timed_at = -math.inf
        self._first_byte_seconds: deque[float] = deque(maxlen=_MEMORY_FIRST_BYTES)
        self._were_short: deque[bool] = deque(maxlen=_MEMORY_FIRST_BYTES)

    def cached_request_arrived(self, now: float) -> None:
        self._cached_arrivals, self._counted_at = self._recent_arrivals(now) + 1, now

    def first_byte(self, tokens: int, seconds: float) -> None:
        self._first_byte_seconds.append(seconds)
        self._were_short.append(tokens <= 2 * _FEWEST_TOKENS)

    def timed(self, tokens: float, seconds: float, now: float) -> None:
        """A rate from short requests is mostly their round trip. A step shows what longer ones get."""
        if seconds > 0:
            self._last_rate, self._timed_at = tokens / seconds, now

    def size(self, uncached: int, rate: float, seconds: float, now: float) -> int:
        """The tokens of the next step, or 0 to send all that is left."""
        if now - self._timed_at < _MEMORY_SECONDS:
            rate = max(rate, self._last_rate)
        if self._knows_round_trip:
            seconds = max(seconds, self._fewest_seconds)
        tokens = max(_FEWEST_TOKENS, int(rate * seconds))
        overtakers = self._recent_arrivals(now) / _MEMORY_SECONDS * uncached / rate
        pays = uncached > _LAST_PART * tokens and overtakers >= 1 and now >= self._paused_until
        return tokens if pays else 0

    def trial_size(self, seconds: float) -> int:
        """Where every first byte is slow, a tiny step tells distance from prefill. Otherwise 0."""
        return _FEWEST_TOKENS if not self._knows_round_trip and self._fewest_seconds > seconds else 0

    def verify(self, usage: Usage | None, earlier: int, was_trial: bool, now: float) -> bool:
        """Whether to go on. `earlier` is the real size of the step before, which it should have read."""
        if usage is None or usage.read_tokens is None or usage.read_tokens < earlier - _slack(usage, earlier):
            pause = _FIRST_PAUSE_SECONDS * 2 ** min(self._failures, 20)
            self._failures += 1
            self._paused_until = now + min(pause, _LONGEST_PAUSE_SECONDS)
            return False
        if earlier:
            self._failures = 0
        # One that was all cached shows that the prompt is not cold, or cannot be cut here.
        return was_trial or usage.input_tokens - usage.read_tokens >= _FEWEST_TOKENS / 2

    @property
    def _knows_round_trip(self) -> bool:
        """One short request may have waited for something else."""
        return self._were_short.count(True) > 1

    @property
    def _fewest_seconds(self) -> float:
        """Every first byte takes a round trip, so the quickest bounds it."""
        return _FEWEST_ROUND_TRIPS * min(self._first_byte_seconds, default=0.0)

    def _recent_arrivals(self, now: float) -> float:
        return self._cached_arrivals * math.exp((self._counted_at - now) / _MEMORY_SECONDS)


def _slack(usage: Usage, earlier: int) -> float:
    """Engines cache whole blocks, and each step ends in a few tokens of the template."""
    return max(_FEWEST_TOKENS, (usage.input_tokens - earlier) / 2)
