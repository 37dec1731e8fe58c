"""A provider's side of a rate limit. Time is an argument, and must not go back."""

import math
from collections import deque
from dataclasses import dataclass
from typing import Literal

Shape = Literal["window", "bucket"]


@dataclass(slots=True)
class Charge:
    at: float
    amount: float


class SlidingWindow:
    """At most `limit` in any `period` seconds."""

    def __init__(self, limit: float, period: float = 60.0) -> None:
        self.limit = limit
        self.period = period
        self._charges: deque[Charge] = deque()
        self._used = 0.0

    def remaining(self, now: float) -> float:
        while self._charges and self._charges[0].at + self.period <= now:
            self._used -= self._charges.popleft().amount
        return self.limit - self._used

    def wait(self, amount: float, now: float) -> float:
        """Seconds until `amount` fits: 0 if it does now, infinite if it never will."""
        short = amount - self.remaining(now)
        if short <= 0:
            return 0.0
        if amount > self.limit:
            return math.inf
        for charge in self._charges:
            short -= charge.amount
            if short <= 0:
                return charge.at + self.period - now
        return self.period

    def charge(self, amount: float, now: float) -> Charge:
        """Counts `amount`, whether or not it fits."""
        self.remaining(now)
        self._charges.append(charge := Charge(now, amount))
        self._used += amount
        return charge

    def correct(self, charge: Charge, amount: float, now: float) -> None:
        """Replaces an estimate with the real amount."""
        self.remaining(now)
        if charge.at + self.period > now:
            self._used += amount - charge.amount
            charge.amount = amount

    def until_full(self, now: float) -> float:
        self.remaining(now)
        return self._charges[-1].at + self.period - now if self._charges else 0.0


class TokenBucket:
    """Holds `limit`, and refills by as much every `period` seconds. Methods are as in `SlidingWindow`."""

    def __init__(self, limit: float, period: float = 60.0) -> None:
        self.limit = limit
        self.period = period
        self._level = limit
        self._at = -math.inf

    def remaining(self, now: float) -> float:
        self._level = min(self.limit, self._level + (now - self._at) * self.limit / self.period)
        self._at = now
        return self._level

    def wait(self, amount: float, now: float) -> float:
        if amount > self.limit:
            return math.inf
        return max(0.0, amount - self.remaining(now)) * self.period / self.limit

    def charge(self, amount: float, now: float) -> Charge:
        self._level = self.remaining(now) - amount
        return Charge(now, amount)

    def correct(self, charge: Charge, amount: float, now: float) -> None:
        self._level = self.remaining(now) + charge.amount - amount
        charge.amount = amount

    def until_full(self, now: float) -> float:
        return self.wait(self.limit, now)


Limiter = SlidingWindow | TokenBucket


def make_limiter(shape: Shape, limit: float, period: float = 60.0) -> Limiter:
    return SlidingWindow(limit, period) if shape == "window" else TokenBucket(limit, period)
