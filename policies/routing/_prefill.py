"""How much prefill an engine has been given and has not finished, and how fast it gets through it."""

import math

from policies.routing._lanes import Lanes
from policies.routing.pool import Assignment

_MEMORY_SECONDS = 60.0
"""Seconds of prefill over which a measured rate fades."""
_MEMORY_REPLIES = 200
_FEWEST_REPLIES = 8
_LATE_SECONDS, _LATE_TIMES = 5.0, 4
"""A first byte that is this much later than expected awaits something other than prefill."""


class _RateFromFirstBytes:
    """Tokens over the time in which any streamed request awaited its first byte."""

    def __init__(self) -> None:
        self._tokens = self._seconds = self._count = 0.0

    def add(self, tokens: int, seconds: float) -> None:
        kept = math.exp(-seconds / _MEMORY_SECONDS)
        self._tokens, self._seconds = self._tokens * kept + tokens, self._seconds * kept + seconds
        self._count = self._count * kept + 1

    def is_usual(self, tokens: int) -> bool:
        """The rate includes each request's fixed costs, so it is too low for much larger ones."""
        return tokens * self._count <= 2 * self._tokens

    @property
    def rate(self) -> float | None:
        return self._tokens / self._seconds if self._tokens and self._seconds else None


class _RateFromWholeReplies:
    """A reply that is not streamed shows only prefill and decoding together, so a regression parts them.

    It gives the highest rate that the replies allow. Too high only orders fewer requests, while too low
    would leave the engine idle.
    """

    def __init__(self) -> None:
        self._count = 0
        self._means = [0.0] * 3
        self._covariances = [[0.0] * 3 for _ in range(3)]
        self.rate: float | None = None

    def add(self, cold_tokens: int, output_tokens: int, seconds: float) -> None:
        self._count = min(self._count + 1, _MEMORY_REPLIES)
        weight = 1 / self._count
        errors = [
            each - mean for each, mean in zip((cold_tokens, output_tokens, seconds), self._means, strict=True)
        ]
        for index, (error, row) in enumerate(zip(errors, self._covariances, strict=True)):
            self._means[index] += weight * error
            row[:] = [
                (1 - weight) * (old + weight * error * other) for old, other in zip(row, errors, strict=True)
            ]
        self.rate = self._fit() if self._count >= _FEWEST_REPLIES else None

    def _fit(self) -> float | None:
        (cold, cold_output, cold_time), (_, output, output_time), (_, _, time) = self._covariances
        if output > 0:  # Take away all that the length of the output could explain.
            cold -= cold_output**2 / output
            cold_time -= cold_output * output_time / output
            time -= output_time**2 / output
        if cold < 1:
            return None
        seconds_a_token = cold_time / cold
        error = math.sqrt(max(0.0, time - seconds_a_token * cold_time) / cold / (self._count - 3))
        fewest_seconds = seconds_a_token - 2 * error
        return 1 / fewest_seconds if fewest_seconds > 0 else None


class PrefillBacklog:
    """One replica's requests that are sent and not yet prefilled, taken to be served in that order."""

    def __init__(self) -> None:
        self._streamed: dict[Assignment, None] = {}
        self._streamed_tokens = 0
        self._whole: dict[Assignment, float] = {}
        """Replies that are not streamed, with the moment at which each should be prefilled."""
        self._busy_until = -math.inf
        self._last_first_byte = -math.inf
        self._from_first_bytes = _RateFromFirstBytes()
        self._from_whole_replies = _RateFromWholeReplies()
        self._alone = _RateFromFirstBytes()
        """Of the streams that had no other ahead of them."""
        self.lanes = Lanes()

    @property
    def rate(self) -> float | None:
        """Tokens a second, or None while nothing has shown it."""
        return max(self._from_first_bytes.rate or 0, self._from_whole_replies.rate or 0) or None

    def room_at(self, lead_seconds: float, fewest_tokens: int, now: float) -> float:
        """When the engine should get more, so that it has `lead_seconds` of work in hand."""
        if (rate := self.rate) is None:
            return -math.inf
        if self.lanes.tokens and self.lanes.have_room(*self._in_hand(now)):
            return -math.inf
        lead_tokens = max(fewest_tokens, lead_seconds * rate)
        # Streams show when they are slow, so time alone does not let work pile up behind the first of them.
        if self._streamed and self._streamed_tokens - next(iter(self._streamed)).work >= lead_tokens:
            return self._busy_until + self.patience(self._streamed_tokens)
        return self._busy_until - lead_tokens / rate

    def patience(self, tokens: int) -> float:
        return _LATE_SECONDS + _LATE_TIMES * self._seconds(tokens)

    def sent(self, assignment: Assignment, streams: bool, now: float) -> None:
        if not (streams or self._from_whole_replies.rate):
            # Nothing would show that the streams' rate is too low for these, and the engine would idle.
            self._whole[assignment] = now
            return
        self._busy_until = max(self._busy_until, now) + self._seconds(assignment.work)
        if streams:
            self._streamed[assignment] = None
            self._streamed_tokens += assignment.work
        else:
            self._whole[assignment] = self._busy_until

    def prefilled(self, assignment: Assignment, now: float) -> None:
        """The first byte of a stream has come."""
        if assignment in self._streamed:
            while (oldest := next(iter(self._streamed))) is not assignment and (
                now > oldest.started + self.patience(oldest.work)
            ):
                self.ended(oldest, now)  # It is stuck, and must not keep the others waiting.
            self._look_for_lanes(assignment, oldest, now)
            self._from_first_bytes.add(assignment.work, now - max(oldest.started, self._last_first_byte))
            self._last_first_byte = now
            self.ended(assignment, now)

    def answered(self, assignment: Assignment, cold_tokens: int, output_tokens: int, now: float) -> None:
        if assignment in self._whole:
            self._from_whole_replies.add(cold_tokens, output_tokens, now - assignment.started)

    def ended(self, assignment: Assignment, now: float) -> None:
        """However it ended, the engine is no longer prefilling it."""
        if assignment in self._streamed:
            del self._streamed[assignment]
            self.lanes.forget(assignment)
            self._streamed_tokens -= assignment.work
        elif self._whole.pop(assignment, now) <= now:
            return
        moment = now
        for each, due in self._whole.items():
            if due > now:
                moment = self._whole[each] = min(due, moment + self._seconds(each.work))
        self._busy_until = moment + self._seconds(self._streamed_tokens)

    def _in_hand(self, now: float) -> tuple[int, int]:
        """Requests, and their tokens."""
        whole = [each.work for each, due in self._whole.items() if due > now]
        return len(self._streamed) + len(whole), self._streamed_tokens + sum(whole)

    def _look_for_lanes(self, stream: Assignment, oldest: Assignment, now: float) -> None:
        was_behind = self._last_first_byte > stream.started
        if oldest is not stream:
            self.lanes.overtook(stream, oldest, len(self._streamed), now)
        elif not was_behind:
            self._alone.add(stream.work, now - stream.started)
        if rate := self._alone.rate:
            # Where others use the engine too, a request that seemed alone may have waited for theirs.
            is_telling = was_behind and self._alone.is_usual(stream.work) and not stream.replica.is_shared
            gap = now - self._last_first_byte if is_telling else None
            self.lanes.prefilled(stream, stream.work / rate, gap, len(self._streamed), now)

    def _seconds(self, tokens: int) -> float:
        return tokens / (self.rate or math.inf)
