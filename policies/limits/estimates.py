"""Token counts guessed before a request is sent, and corrected by what replies report."""

import math

_SHORT_PROMPT_BYTES = 256
_LEARNING_RATE = 0.1
_FEWEST_TOKENS_PER_BYTE = 1 / 16
_MOST_TOKENS_PER_BYTE = 1.5
_BLIND_REQUESTS = 4
_BLIND_CAUTION = 1.5
_LONGEST_TEMPLATE_TOKENS = 1000


class Average:
    """A moving mean and deviation that follow the first samples closely, and a peak that halves."""

    __slots__ = ("deviation", "high", "mean", "peak", "samples")

    def __init__(self, mean: float) -> None:
        self.mean = self.high = mean
        """`high` is what to reserve. The peak lifts it at once when the traffic changes."""
        self.deviation = self.peak = 0.0
        self.samples = 0

    def add(self, value: float) -> None:
        self.samples += 1
        rate = max(_LEARNING_RATE, 1 / self.samples)
        error = value - self.mean
        self.mean += rate * error
        if self.samples > 1:
            self.deviation += rate * (abs(error) - self.deviation)
        self.peak = max(value, (self.peak + value) / 2)
        self.high = max(self.mean + 2 * self.deviation, self.peak)


class TokenEstimator:
    """One model's tokens per byte of prompt, its fixed template overhead, and its usual output."""

    def __init__(self) -> None:
        self._per_byte = Average(0.25)
        self._overhead = Average(0.0)
        self._output = Average(64.0)
        self._answered = False
        self._blind = 0

    @property
    def tokens_per_byte(self) -> float:
        return self._per_byte.mean

    def likely_input(self, size: int) -> int:
        return math.ceil(size * self._per_byte.mean + self._overhead.mean)

    def cautious_input(self, size: int) -> int:
        """What to reserve. A burst that arrives before any reply may all be wrong the same way."""
        caution = _BLIND_CAUTION if not self._answered and self._blind > _BLIND_REQUESTS else 1.0
        return math.ceil(caution * size * self._per_byte.high + self._overhead.mean)

    def cautious_output(self) -> int:
        return math.ceil(self._output.high)

    def sent(self) -> None:
        self._blind += 1

    def ended(self) -> None:
        self._blind -= 1

    def answered(self) -> None:
        self._answered = True

    def learn_input(self, size: int, tokens: int) -> None:
        if size < _SHORT_PROMPT_BYTES:
            self._overhead.add(min(_LONGEST_TEMPLATE_TOKENS, max(0.0, tokens - size * self._per_byte.mean)))
        else:
            per_byte = (tokens - self._overhead.mean) / size
            self._per_byte.add(min(_MOST_TOKENS_PER_BYTE, max(_FEWEST_TOKENS_PER_BYTE, per_byte)))

    def learn_output(self, tokens: int) -> None:
        self._output.add(tokens)


class TrafficRate:
    """Real traffic over the last minute, from two fixed minutes with the older one fading out."""

    __slots__ = ("_current", "_minute", "_previous")

    def __init__(self) -> None:
        self._minute = 0.0
        self._previous = self._current = 0

    def add(self, amount: int, now: float) -> None:
        self._roll(now)
        self._current += amount

    def per_minute(self, now: float) -> float:
        self._roll(now)
        return self._current + self._previous * (1 - now % 60 / 60)

    def _roll(self, now: float) -> None:
        minute = now // 60
        if minute > self._minute:
            self._previous = self._current if minute == self._minute + 1 else 0
            self._minute, self._current = minute, 0
