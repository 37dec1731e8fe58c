"""Refreshes each idle prefix a set number of times, as coding agents do for themselves."""

from policies.warming.base import Candidate, Policy


class Fixed(Policy):
    outlives_sessions = False

    def __init__(self, refreshes: int) -> None:
        self._refreshes = refreshes
        self.refusal = f"it has had its {refreshes} refreshes"

    def value(self, candidate: Candidate, now: float) -> float:
        done = candidate.prefix.refreshes
        if done >= self._refreshes and not candidate.hinted:
            return 0.0
        return candidate.tokens / (1 + done)
