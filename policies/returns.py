"""Learns, online, how likely an idle prefix is to be used again in each coming refresh period.

A wait begins with every request. The model counts, for each group of waits and each period, how many
ended in a return and how many outlasted it. Waits still open count too, for as far as they have come.
"""

from collections import OrderedDict

import msgspec
import numpy as np

from policies.events import Lane
from policies.prefixes import Prefix
from policies.scheduler import Floats
from policies.timing import timing

FORMAT_VERSION = 1
PERIODS = 50
SLOTS = 4
"""Open waits are counted by when they began, in slots of this many to a period."""
MAX_MODELS = 256

# A group is a family and a size class: the binary logarithm of the requests so far.
FIRST_OTHER, FIRST_TOOL, FIRST_ENDED, OTHER, TOOL, ENDED, SHARED, HINTED = range(8)
FAMILIES, CLASSES = 8, 6
GROUPS = FAMILIES * CLASSES
STOP_FAMILIES = {"tool_use": TOOL, "end_turn": ENDED}

FIRST_PERIOD_PRIOR = np.array([0.04, 0.2, 0.04, 0.15, 0.25, 0.15, 0.2, 0.5])
"""The chance of a return in the first period after the TTL, before any evidence. It falls from there."""
PRIOR = FIRST_PERIOD_PRIOR[:, None, None] / np.maximum(1, np.arange(PERIODS)) ** 0.75
PRIOR[HINTED] = FIRST_PERIOD_PRIOR[HINTED]
REUSE_PRIOR = 0.85
LEVEL_WEIGHT, SHAPE_WEIGHT = 4.0, 12.0
"""How many returns it takes to move an estimate halfway from its prior: overall, and in one period."""
HALF_LIFE_PERIODS, HALF_LIFE_RETURNS = 1000, 2000
"""Evidence halves in this much time, or sooner as this many newer returns come in."""

RETURNED, OUTLASTED, IN_GRACE = range(3)


def group_of(prefix: Prefix, stop: str, hinted: bool) -> int:
    if prefix.shared:
        family = SHARED
    elif hinted:
        family = HINTED
    else:
        family = STOP_FAMILIES.get(stop, OTHER) - (3 if prefix.requests == 1 else 0)
    if prefix.requests == 1:  # Its size is all that tells one first request from another.
        return family * CLASSES + min(CLASSES - 1, (prefix.tokens >> 11).bit_length())
    return family * CLASSES + min(CLASSES - 1, prefix.requests.bit_length() - 2)


def _refine(prior: Floats, returned: Floats, trials: Floats) -> Floats:
    """Moves hazards toward the counts: first all periods together, then each on its own."""
    expected = (trials * prior).sum(-1, keepdims=True)
    level = prior * (returned.sum(-1, keepdims=True) + LEVEL_WEIGHT) / (expected + LEVEL_WEIGHT)
    hazards: Floats = np.minimum((returned + SHAPE_WEIGHT) / (trials + SHAPE_WEIGHT / level), 1.0)
    return hazards


class ReturnModel:
    """One tenant's traffic to one model on one TTL."""

    def __init__(self, ttl: float, now: float) -> None:
        self.ttl = ttl
        self.period = timing(ttl).due
        self.counts = np.zeros((3, GROUPS, PERIODS))
        self.reuse = np.zeros((2, GROUPS))
        """The share of the last request that each return used again, summed, and the number of returns."""
        self.expiry = np.zeros(2)
        """Likewise, the share that was in fact cold when a prefix came back after its TTL with no warm."""
        self.siblings: list[ReturnModel] = [self]
        self._slot_seconds = self.period / SLOTS
        self._slot = int(now // self._slot_seconds)
        self._waiting = np.zeros((PERIODS * SLOTS, GROUPS), np.int32)
        self._cells = self._waiting.data.cast("B").cast("i")  # Far quicker than NumPy for one cell.
        self._new_returns = 0
        self._hazards: Floats | None = None
        self._yields: dict[tuple[int, int, int], float] = {}

    def begin_wait(self, group: int, since: float, now: float) -> None:
        self.advance(now)
        age = max(0, self._slot - int(since // self._slot_seconds))
        if age < PERIODS * SLOTS:
            self._cells[age * GROUPS + group] += 1

    def drop_wait(self, group: int, since: float) -> int:
        """Stops counting a wait whose end will not be seen. Returns the periods it was counted to outlast."""
        age = max(0, self._slot - int(since // self._slot_seconds))
        if age < PERIODS * SLOTS and self._cells[age * GROUPS + group] > 0:
            self._cells[age * GROUPS + group] -= 1
        return age // SLOTS

    def end_wait(self, group: int, since: float, at: float, reused: float) -> None:
        if at - since >= self.period:
            self.advance(at)
        outlasted = self.drop_wait(group, since)
        period = int((at - since) / self.period)
        if not 0 < period < PERIODS:
            return
        counts = self.counts[:, group]
        counts[RETURNED, period] += 1
        counts[IN_GRACE, period] += at - since - (period - 1) * self.period <= self.ttl
        if outlasted > period:
            counts[OUTLASTED, period] = max(0.0, counts[OUTLASTED, period] - 1)
        self.reuse[:, group] += reused, 1
        self._new_returns += 1

    def saw_expiry(self, cold_share: float) -> None:
        self.expiry = self.expiry * 0.98 + (cold_share, 1)

    def restore(self, counts: Floats, reuse: Floats, expiry: Floats) -> None:
        self.counts, self.reuse, self.expiry, self._hazards = counts, reuse, expiry, None
        self._yields.clear()

    def advance(self, now: float) -> None:
        steps = int(now // self._slot_seconds) - self._slot
        if steps <= 0:
            return
        self._slot += steps
        # Only time with traffic ages the evidence, so that it survives a weekend or a restart.
        kept = 0.5 ** (min(steps / SLOTS, 1) / HALF_LIFE_PERIODS + self._new_returns / HALF_LIFE_RETURNS)
        self.counts *= kept
        self.reuse *= kept
        waiting = self._waiting
        while steps and waiting.any():
            step = min(steps, SLOTS)
            passing = waiting.reshape(PERIODS, SLOTS, GROUPS)[1:, SLOTS - step :]
            self.counts[OUTLASTED, :, 1:] += passing.sum(1).T
            waiting[step:] = waiting[:-step]
            waiting[:step] = 0
            steps -= step
        self._new_returns, self._hazards = 0, None
        self._yields.clear()

    def yield_per_refresh(self, group: int, period: int, refreshes: int, now: float) -> float:
        """The share of a prefix that each refresh saves from going cold, on average.

        That is for the best plan that refreshes at the start of `period` and up to `refreshes` times in all.
        """
        self.advance(now)
        key = group, period, refreshes
        if (best := self._yields.get(key)) is None:
            best = self._yields[key] = self._best_plan(group, period, refreshes) * self._worth(group)
        return best

    def _best_plan(self, group: int, first: int, refreshes: int) -> float:
        if self._hazards is None:
            self._hazards = self._fit()
        periods = slice(first, first + refreshes + 1)
        hazards = self._hazards[group, periods]
        # A return soon after a refresh is one that the entry before it would still have served.
        returned, _, in_grace = self.counts[:, group, periods]
        grace = hazards * (in_grace + 8 * (self.ttl / self.period - 1)) / (returned + 8)
        chances, graces = hazards.tolist(), grace.tolist()
        best = saved = sent = 0.0
        waiting = 1.0
        for chance, early, next_early in zip(chances, graces, graces[1:], strict=False):
            sent += waiting
            saved += waiting * (chance - early + (1 - chance) * next_early)
            waiting *= 1 - chance
            best = max(best, saved / sent)
        return best

    def _worth(self, group: int) -> float:
        family = group // CLASSES
        reuse = 1.0
        if family != SHARED:
            pooled = sum(model.reuse for model in self.siblings)
            reuse = REUSE_PRIOR
            assert isinstance(pooled, np.ndarray)
            for reused, returns in pooled.reshape(2, FAMILIES, CLASSES)[:, family].sum(1), pooled[:, group]:
                reuse = (reused + 8 * reuse) / (returns + 8)
        return float(reuse * (self.expiry[0] + 4) / (self.expiry[1] + 4))

    def _evidence(self) -> Floats:
        """Returns and trials. An open wait is a trial for the part of its period that it has seen."""
        seen = (np.arange(SLOTS) / SLOTS) @ self._waiting.reshape(PERIODS, SLOTS, GROUPS)
        seen[0] = 0
        returned = self.counts[RETURNED]
        evidence = np.stack([returned, returned + self.counts[OUTLASTED] + seen.T])
        return evidence.reshape(2, FAMILIES, CLASSES, PERIODS)

    def _fit(self) -> Floats:
        """From the family to the group over all the tenant's models, and from there to this model."""
        own = pooled = self._evidence()
        for model in self.siblings[-8:]:
            if model is not self:
                model.advance(self._slot * self._slot_seconds)
                pooled = pooled + model._evidence()
        hazards = _refine(_refine(PRIOR, *pooled.sum(2, keepdims=True)), *pooled)
        if pooled is not own:
            returned, expected = own[0].sum((1, 2)), (own[1] * hazards).sum((1, 2))
            hazards *= ((returned + SHAPE_WEIGHT) / (expected + SHAPE_WEIGHT))[:, None, None]
        return np.minimum(hazards, 1.0).reshape(GROUPS, PERIODS)


class _Version(msgspec.Struct):
    version: int


class _SavedModel(msgspec.Struct):
    tenant: str
    model: str
    ttl: float
    counts: dict[int, float]
    """Only the cells that are not zero."""
    reuse: dict[int, float]
    expiry: dict[int, float]


class _Saved(_Version):
    models: list[_SavedModel]


def _sparse(array: Floats) -> dict[int, float]:
    cells = np.flatnonzero(array > 1e-3)
    return dict(zip(cells.tolist(), array.flat[cells].round(3).tolist(), strict=True))


def _dense(cells: dict[int, float], like: Floats) -> Floats:
    if not all(0 <= cell < like.size and 0 <= count < 1e15 for cell, count in cells.items()):
        raise ValueError("the saved model has a count that is out of range")
    array = np.zeros_like(like)
    array.flat[list(cells)] = list(cells.values())
    return array


class ReturnModels:
    """Every model of one upstream. Evidence is pooled within a tenant, and never across tenants."""

    def __init__(self) -> None:
        self._models: OrderedDict[tuple[str, str, float], ReturnModel] = OrderedDict()

    def find(self, lane: Lane) -> ReturnModel | None:
        return self._models.get((lane.tenant, lane.model, lane.terms.ttl or 0.0))

    def open(self, tenant: str, name: str, ttl: float, now: float) -> ReturnModel:
        key = tenant, name, ttl
        if (model := self._models.get(key)) is not None:
            self._models.move_to_end(key)
            return model
        model = ReturnModel(ttl, now)
        for other_key, other in self._models.items():
            if other_key[::2] == (tenant, ttl):
                model.siblings = other.siblings
                model.siblings.append(model)
                break
        self._models[key] = model
        if len(self._models) > MAX_MODELS:
            _, oldest = self._models.popitem(last=False)
            oldest.siblings.remove(oldest)
        return model

    def export(self) -> bytes:
        models = [
            _SavedModel(*key, _sparse(model.counts), _sparse(model.reuse), _sparse(model.expiry))
            for key, model in self._models.items()
        ]
        return msgspec.json.encode(_Saved(FORMAT_VERSION, models))

    def restore(self, data: bytes) -> None:
        """Replaces the counts of the models that `data` names. Bad data raises and changes nothing."""
        try:
            if (version := msgspec.json.decode(data, type=_Version).version) != FORMAT_VERSION:
                raise ValueError(f"the saved model has version {version}, not {FORMAT_VERSION}")
            saved = msgspec.json.decode(data, type=_Saved).models[-MAX_MODELS:]
        except msgspec.DecodeError as error:
            raise ValueError(f"the saved model cannot be read: {error}") from error
        if not all(each.ttl > 0 for each in saved):
            raise ValueError("the saved model has a TTL that is not positive")
        blank = ReturnModel(1.0, 0.0)
        arrays = [
            (
                _dense(each.counts, blank.counts),
                _dense(each.reuse, blank.reuse),
                _dense(each.expiry, blank.expiry),
            )
            for each in saved
        ]
        for each, restored in zip(saved, arrays, strict=True):
            model = self.open(each.tenant, each.model, each.ttl, 0.0)
            model.restore(*restored)
