"""What must be true after the soak. Some claims only show that the run was hard enough to mean something."""

import time
from bisect import bisect
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bench.soak.faults import Faults
from bench.soak.rig import GATEWAYS, REDIS_TIMEOUT_SECONDS, Member, Rig
from bench.soak.traffic import CYCLE_SECONDS, CYCLES, OUTPUT_TOKENS, Call
from gateway.config import MEBIBYTE
from gateway.process.status import Status

LEASE_SLACK_SECONDS = 5.0
"""A window's two seconds for transit, a slot's width, and the age of a level that a gateway shows."""
REST_SECONDS = 12
"""A gateway gives its free memory back every 10 s."""
_BUSY_ENOUGH = 0.95
_MOST_GROWTH_MEBIBYTES = 3
_MORE_LINES_THAN_A_PIPE_HOLDS = 50
_MOST_EXTRA_FILES = 8
"""The pool of Redis connections opens as it is needed."""


class Claim(NamedTuple):
    text: str
    holds: bool
    evidence: str


@dataclass
class Outcome:
    rig: Rig
    faults: Faults
    calls: list[Call]
    starts: list[float]
    rests: list[float]
    """When each cycle began, and when its last reply came."""
    at_rest: list[Status]
    """Of each live gateway, one lease after the last reply."""

    def claims(self) -> Iterator[Claim]:
        yield from self._limits()
        yield self._failures()
        yield from self._leases()
        yield from self._redis()
        yield from self._outputs()
        yield from self._resources()
        lines = (line for member in self.rig.members for line in member.log() if line["level"] == "error")
        errors = Counter(line["event"] for line in lines if not self._reports_a_fault(line))
        yield Claim("No gateway logs an error but those caused", not errors, str(dict(errors) or "none"))

    def _reports_a_fault(self, line: dict[str, Any]) -> bool:
        if line["event"] == "usage_not_stored":
            at, slack = line["time"] - time.time() + time.monotonic(), 2 * REDIS_TIMEOUT_SECONDS
            return any(began <= at <= ended + slack for began, ended in self.faults.redis_outages)
        return bool(line["event"] == "recording_stopped")

    def _clock(self, moment: float) -> str:
        cycle = max(0, bisect(self.starts, moment) - 1)
        return f"{cycle * CYCLE_SECONDS + (moment - self.starts[cycle]) * self.rig.speed:.0f} s"

    def _limits(self) -> Iterator[Claim]:
        log, limit = self.rig.provider.log, self.rig.token_limit
        refused = [row for row in log if row.status == 429]
        when = f", from {self._clock(refused[0].at)} to {self._clock(refused[-1].at)}" if refused else ""
        yield Claim(
            "The upstream's limiter refuses nothing",
            not refused,
            f"{len(refused)} of {len(log):,}{when}; it ran up to {self.rig.worst_lag:.1f} s late",
        )
        served = [(row.at, row.usage.input_tokens + row.usage.output_tokens) for row in log if row.usage]
        at, tokens = np.array(served).T
        totals = np.concatenate(([0], np.cumsum(tokens)))
        use = (totals[1:] - totals[np.searchsorted(at, at - self.rig.window)]) / limit
        cycle = np.searchsorted(self.starts, at) - 1
        peaks = [use[cycle == number].max() for number in range(CYCLES)]
        shown = ", ".join(f"{peak:.1%}" for peak in peaks)
        yield Claim(
            "Every rush uses up the token limit", min(peaks) >= _BUSY_ENOUGH, f"busiest windows {shown}"
        )

    def _failures(self) -> Claim:
        arrived = {row.tag: row.at for row in reversed(self.rig.provider.log)}
        causes: Counter[str] = Counter()
        for tag, call in enumerate(self.calls):
            killed_at = call.member.killed_at
            if call.failure is None:
                continue
            if killed_at and call.sent_at <= killed_at <= call.ended_at:
                causes["on the killed gateway"] += 1
            elif any(arrived.get(tag, np.inf) <= reset <= call.ended_at for reset in self.faults.resets):
                causes["at the upstream when it reset"] += 1
            elif any(call.sent_at <= reset <= call.ended_at <= reset + 1 for reset in self.faults.resets):
                causes["on their way there"] += 1
            else:
                causes[f"UNEXPLAINED ({call.failure})"] += 1
        return Claim(
            "Only requests in flight on a killed part fail",
            not any(cause.startswith("UNEXPLAINED") for cause in causes),
            f"of {len(self.calls):,}: " + ", ".join(f"{n} {cause}" for cause, n in causes.most_common(6)),
        )

    def _leases(self) -> Iterator[Claim]:
        tokens, seconds = self.faults.stranded_tokens, self.faults.stranded_seconds
        yield Claim(
            "A dead gateway's reservations end with their lease",
            tokens > 0 and seconds <= self.rig.window + LEASE_SLACK_SECONDS,
            f"{tokens:,} tokens, free {seconds:.1f} s after the kill; a window is {self.rig.window:g} s",
        )
        budgets = [budget for status in self.at_rest for budget in status.budgets]
        held = sum(budget.limit - budget.remaining for budget in budgets)
        still_open = sum(status.totals.open_reservations for status in self.at_rest)
        yield Claim(
            "One lease after the last reply, nothing is reserved",
            len(budgets) >= GATEWAYS and not held and not still_open,
            f"{still_open} open, {held} held in {len(budgets)} readings of a budget",
        )

    def _redis(self) -> Iterator[Claim]:
        outages = self.faults.redis_outages
        rejoins = [sum(line["event"] == "redis_up" for line in each.log()) for each in self._survivors]
        yield Claim(
            "Gateways notice each Redis outage, and rejoin",
            min(rejoins) >= len(outages) and all(status.redis == "up" for status in self.at_rest),
            f"{len(outages)} outages; rejoined {' and '.join(map(str, rejoins))} times",
        )
        # Only a warm caps its answer below the scripted length.
        answered = ((row.at, row.usage) for row in self.rig.provider.log if row.status == 200)
        warms = [at for at, usage in answered if usage and usage.output_tokens < OUTPUT_TOKENS]
        blind = sum(began + REDIS_TIMEOUT_SECONDS < at < ended for at in warms for began, ended in outages)
        yield Claim(
            "Warms are sent, but never while Redis is away",
            bool(warms) and not blind,
            f"{len(warms):,} warms, {blind} in an outage",
        )

    def _served(self, member: Member, began: float, ended: float) -> int:
        calls = (call for call in self.calls if call.member is member and call.failure is None)
        return sum(began < call.sent_at and call.ended_at < ended for call in calls)

    def _outputs(self) -> Iterator[Claim]:
        assert self.faults.blocked_log and self.faults.full_disk
        member, began, ended = self.faults.blocked_log
        served = self._served(member, began, ended)
        logged = sum(line["event"] == "request" for line in member.log())
        sent = sum(call.member is member for call in self.calls)
        yield Claim(
            "A gateway whose log is not read serves on, and loses no line",
            served > _MORE_LINES_THAN_A_PIPE_HOLDS and logged == sent,
            f"{served:,} served meanwhile; {logged:,} lines for {sent:,} requests",
        )
        member, began = self.faults.full_disk
        served = self._served(member, began, np.inf)
        states = [status.recording for status in self.at_rest]
        stopped = [each for each, state in zip(self.rig.alive, states, strict=True) if state != "on"]
        yield Claim(
            "A gateway whose disk is full serves on, and says that its recording stopped",
            served > 0 and stopped == [member],
            f"{served:,} served since; recordings: {', '.join(states)}",
        )
        large = [call.failure is None for call in self.calls if call.is_large]
        yield Claim(
            "Most large streams miss the faults, and arrive whole",
            2 * sum(large) > len(large),
            f"{sum(large)} of {len(large)}",
        )

    @property
    def _survivors(self) -> list[Member]:
        return [member for member in self.rig.members[:GATEWAYS] if member.killed_at is None]

    def _mebibytes(self, member: Member, cycle: int) -> float:
        """The least in the rest after it. At other times it also holds a backlog, which is no leak."""
        return min(
            reading.memory_bytes / MEBIBYTE
            for reading in member.readings
            if 0 <= reading.at - self.rests[cycle] < REST_SECONDS
        )

    def _resources(self) -> Iterator[Claim]:
        memory = [[self._mebibytes(member, cycle) for cycle in range(CYCLES)] for member in self._survivors]
        yield Claim(
            "Memory stays flat",
            all(last - middle <= _MOST_GROWTH_MEBIBYTES for _, middle, last in memory),
            "least MiB in each rest: "
            + "; ".join(", ".join(f"{each:.1f}" for each in row) for row in memory),
        )
        files = [[reading.open_files for reading in member.readings] for member in self.rig.alive]
        yield Claim(
            "Open files stay flat",
            all(row[-1] - row[0] <= _MOST_EXTRA_FILES for row in files),
            "first, most, last: " + "; ".join(f"{row[0]}, {max(row)}, {row[-1]}" for row in files),
        )
