"""The gateway's side of the limits, and its ledger, on the virtual clock."""

import math
import operator
from collections import deque

from msgspec import Struct

from policies.events import Headroom, Ledger
from policies.limits._headroom import LimitState, headroom_within
from policies.limits._ledger import DAY_SECONDS
from policies.limits.meters import Charge, Claim, Limit, Meters, Reserve

BURST_MARGIN = 0.2
HOUR = 3600


class Limits(Struct, frozen=True):
    rpm: int | None = None
    tpm: int | None = None
    warm_tpm: int | None = None


class SimulatedBudgets:
    """Runs the gateway's own quota arithmetic. The provider's limiter, which checks it, shares none."""

    def __init__(self, limits: Limits) -> None:
        self._meters = Meters()
        self._requests = Limit("requests", limits.rpm) if limits.rpm else None
        self._tokens = Limit("tokens", limits.tpm) if limits.tpm else None
        self._warm_tokens = None if limits.warm_tpm is None else Limit("warm", limits.warm_tpm)

    def wait(self, tokens: int, now: float) -> float:
        """Reserves a real request and returns 0, or returns the seconds until it could fit."""
        if self._tokens and tokens > self._tokens.amount:
            return math.inf
        costs = [(limit, cost) for limit, cost in ((self._requests, 1), (self._tokens, tokens)) if limit]
        if not costs:
            return 0.0
        answer = self._meters.apply(Reserve([Claim(*each) for each in costs], "real"), _milliseconds(now))
        if not answer.granted:
            return (answer.wait + 1) / 1000
        for limit, cost in costs:
            self._meters.apply(Charge(_real(limit), cost), _milliseconds(now))
        return 0.0

    def reserve_warm(self, tokens: int, now: float) -> bool:
        costs = (self._requests, 1), (self._tokens, tokens)
        claims = [Claim(limit, cost, _margin(limit)) for limit, cost in costs if limit]
        if self._warm_tokens:
            claims.append(Claim(self._warm_tokens, tokens))
        return self._meters.apply(Reserve(claims), _milliseconds(now)).granted

    def headroom(self, now: float) -> Headroom:
        tokens = self._readings(self._tokens, now)
        if cap := self._warm_tokens:
            tokens.append(LimitState(self._level(cap, now), margin=0, spare=cap.amount))
        return headroom_within(self._readings(self._requests, now), tokens)

    def _readings(self, limit: Limit | None, now: float) -> list[LimitState]:
        if limit is None:
            return []
        return [LimitState(self._level(limit, now), _margin(limit), self._level(_real(limit), now))]

    def _level(self, limit: Limit, now: float) -> int:
        return self._meters.apply(Charge(limit, 0), _milliseconds(now)).levels[0]


def _real(limit: Limit) -> Limit:
    """Meters real traffic alone."""
    return Limit("real " + limit.key, limit.amount)


def _margin(limit: Limit) -> int:
    return math.ceil(limit.amount * BURST_MARGIN)


def _milliseconds(seconds: float) -> int:
    return int(seconds * 1000)


class DayLedger:
    """One scope's last day, by the hour: this one and the last 23.

    The gateway's day slides in steps of 12 minutes, which changes about one refresh in 3,000.
    """

    def __init__(self) -> None:
        self._hours: deque[tuple[float, tuple[int, int, int]]] = deque()
        """Each hour that had an entry, with the totals as they were before it."""
        self._totals = 0, 0, 0

    def add(self, now: float, *, real_spend: float = 0.0, warm_spend: float = 0.0, gain: float = 0.0) -> None:
        real, warm, gained = self._totals
        if not self._hours or self._hours[-1][0] < now // HOUR:
            self._hours.append((now // HOUR, self._totals))
        self._totals = real + round(real_spend), warm + round(warm_spend), gained + round(gain)

    def read(self, now: float) -> Ledger:
        while self._hours and self._hours[0][0] <= (now - DAY_SECONDS) // HOUR:
            self._hours.popleft()
        before = self._hours[0][1] if self._hours else self._totals
        return Ledger(*map(operator.sub, self._totals, before))
