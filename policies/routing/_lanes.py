"""Whether a replica prefills several prompts at once, as a balancer in front of several engines does."""

import math

from policies.routing.pool import Assignment

_MARGIN_SECONDS = 0.25
"""Requests that are sent or answered closer together than this may have been in one batch."""
_SLOWED_TIMES, _SLOWED_SECONDS = 2, 0.5
_SLOWED_PER_LANE = 4
"""A balancer that picks at random slows some requests long before all its engines are busy."""


class Lanes:
    """How many prefills a replica may have in hand, and how large.

    An engine that serves one queue in order gives none of the signs that add a lane, so it keeps to one.
    """

    def __init__(self) -> None:
        self._count = 1.0
        self.tokens = 0
        """The largest prefill that has run beside another. A batch of short ones shows nothing more."""
        self._passed: dict[Assignment, list[tuple[float, int]]] = {}
        """When a later stream overtook each, and how many were in hand then."""

    @property
    def count(self) -> int:
        return math.ceil(self._count)

    def have_room(self, in_hand: int, tokens: int) -> bool:
        return in_hand < self.count and tokens < self.count * self.tokens

    def overtook(self, later: Assignment, earlier: Assignment, in_hand: int, now: float) -> None:
        """That counts only once the earlier one has shown that it was not just waiting."""
        if later.started - earlier.started >= _MARGIN_SECONDS:
            self._passed.setdefault(earlier, []).append((now, in_hand))

    def prefilled(
        self, stream: Assignment, alone: float, gap: float | None, in_hand: int, now: float
    ) -> None:
        """`alone` is what it should take on an idle replica, and `gap` the time since the last first byte."""
        passes, took = self._passed.pop(stream, ()), now - stream.started
        if took > _SLOWED_TIMES * alone + _SLOWED_SECONDS:
            self._count = max(1.0, self._count - 1 / _SLOWED_PER_LANE)
            self.tokens *= self._count > 1
            return
        for moment, in_hand_then in passes:
            if now - moment >= _MARGIN_SECONDS:
                self._widen(in_hand_then, stream.work)
        # It took its usual time, yet ended too soon after the one before to have waited for that.
        if gap is not None and alone >= _MARGIN_SECONDS and gap < 0.6 * alone < took < 1.5 * alone:
            self._widen(in_hand + 1, stream.work)

    def forget(self, stream: Assignment) -> None:
        self._passed.pop(stream, None)

    def _widen(self, in_hand: int, tokens: int) -> None:
        """To at most twice what has been tried."""
        self.tokens = max(self.tokens, tokens)
        if self._count < 2 * in_hand:
            self._count += 1
