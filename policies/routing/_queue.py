"""Keeps each engine's queue in the gateway, where requests that are cached can go first.

In order of arrival, a conversation's history is evicted while its request waits behind cold ones. It then
has to be prefilled again, which lengthens the queue and evicts more: past some load, a fleet collapses.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

from msgspec import Struct

from policies.events import Request, Usage
from policies.routing._prefill import PrefillBacklog
from policies.routing._steps import Cut, Stepper, cut_at
from policies.routing.pool import Assignment, ReplicaPool
from policies.routing.replica import REQUEST_TOKENS, Replica

COLD_DELAY = 10
"""A request may be overtaken for this many times as long as its own prefill takes.

What it has cached counts the other way, since it would lose that by waiting."""
_FEWEST_LEAD_TOKENS = 256
_ESTIMATE_SECONDS = 0.25
"""An estimate of what is cached is made afresh at each pick, unless it is younger than this."""
_LONGEST_SLEEP_SECONDS = 1.0


class Standing(Struct, frozen=True):
    """What orders a request, besides the cache."""

    streams: bool = True
    priority: int = 1
    """Lower goes first."""
    tenant: str = ""
    weight: float = 1.0
    may_step: bool = False
    """Whether leading parts of its prompt may be sent ahead of it."""


@dataclass(slots=True, eq=False)
class Turn:
    """A request from its arrival at the pool to its end. `assignment` is set when it is to be sent.

    While `step` is set, that part of its prompt is to be sent instead, and it keeps its place in line.
    """

    request: Request | None
    tokens: int
    standing: Standing
    arrived: float
    home: str | None
    avoid: Collection[str]
    replica: Replica
    assignment: Assignment | None = None
    uncached: int = 0
    estimated_at: float = -math.inf
    step: tuple[Cut, Assignment] | None = None
    step_is_trial: bool = False
    stepped: int | None = 0
    """The real size of its last step. None once it is to have no more."""
    step_work: int = 0
    """What all its steps were expected to prefill."""

    @property
    def cached(self) -> int:
        return self.tokens - self.uncached

    def due_at(self, delay: float) -> float:
        """What its own steps cached does not count, or nothing could pass the later half of them."""
        return self.arrived + delay * (self.uncached - max(0, self.cached - self.step_work))


class _Line:
    """One replica's waiting requests, and how far each of their tenants is ahead of its share."""

    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self.backlog = PrefillBacklog()
        self.stepper = Stepper()
        self.turns: dict[Turn, None] = {}
        self.debts: dict[str, float] = {}
        """Of tenants that have requests waiting, in tokens over weight."""

    def next(self, now: float) -> Turn | None:
        """The highest priority; in that, the tenants with the least debt; of theirs, the soonest due.

        Nothing that ranks below a turn starts between its steps: two half-done prompts help nobody.
        """
        delay = COLD_DELAY / (self.backlog.rate or math.inf)
        best = min(
            (turn for turn in self.turns if not (turn.step and self._is_stuck(turn.step[1], now))),
            key=lambda turn: (
                turn.standing.priority,
                self.debts.get(turn.standing.tenant, 0.0),
                turn.due_at(delay),
            ),
            default=None,
        )
        return None if best and best.step else best

    def charge(self, served: Standing, work: int) -> None:
        """The work is its tenant's debt, and every tenant that waits is forgiven its share of it.

        A debt ends when its tenant has nothing waiting. Otherwise an agent that is a tenant of its own would
        wait behind everyone after each cold turn, and lose the history that it has just paid for.
        """
        weights = {turn.standing.tenant: turn.standing.weight for turn in self.turns}
        self.debts[served.tenant] = self.debts.get(served.tenant, 0.0) + work / served.weight
        share = work / sum((weights | {served.tenant: served.weight}).values())
        self.debts = {
            tenant: debt - share for tenant, debt in self.debts.items() if tenant in weights and debt > share
        }

    def _is_stuck(self, step: Assignment, now: float) -> bool:
        return now > step.started + self.backlog.patience(step.work)


class PoolQueue:
    """Routes each request as it arrives, and says when to send it.

    After any call that reports an event, and at `next_check`, the driver sends what `due` returns.
    Every turn ends in `finish`, whether or not it was sent.
    """

    def __init__(self, pool: ReplicaPool) -> None:
        self._pool = pool
        self._lines: dict[Replica, _Line] = {}
        self._busy: dict[Replica, _Line] = {}
        """The lines that somebody waits in."""

    def arrive(
        self,
        request: Request | None,
        tokens: int,
        standing: Standing | None,
        now: float,
        home: str | None = None,
        avoid: Collection[str] = (),
    ) -> Turn:
        """The turn comes back with its assignment if it is to be sent at once, as one with no standing is."""
        replica = self._pool.choose(request, now, home, avoid)
        tokens = max(tokens, request.tokens[-1]) if request else tokens
        turn = Turn(request, tokens, standing or Standing(), now, home, avoid, replica)
        line = self._line(replica)
        may_pass = not line.turns and self._room_at(line, now) <= now
        if standing is None or (may_pass and not self._next_cut(turn, line, now)):
            self._send(turn, line, now)
            assert turn.assignment
            uncached = turn.assignment.work
        else:
            self._join(turn, now)
            uncached = turn.uncached
        if 2 * uncached < tokens:
            line.stepper.cached_request_arrived(now)
        return turn

    def due(self, now: float) -> list[Turn]:
        for replica in [replica for replica in self._busy if not self._pool.is_serving(replica, now)]:
            self._route_again(replica, now)
        sent = []
        for line in list(self._busy.values()):
            while line.turns and (turn := self._pick(line, now)):
                if cut := self._next_cut(turn, line, now):
                    self._send_step(turn, cut, line, now)
                else:
                    work = turn.step_work + turn.uncached + REQUEST_TOKENS
                    self._leave(turn)
                    self._send(turn, line, now)
                    line.charge(turn.standing, work)
                sent.append(turn)
        return sent

    def step_ended(self, turn: Turn, usage: Usage | None, now: float) -> None:
        """With no usage if it failed. Only the request itself can count against the replica."""
        self._end_step(turn, usage, now)
        goes_on = self._line(turn.replica).stepper.verify(usage, turn.stepped or 0, turn.step_is_trial, now)
        turn.stepped = usage.input_tokens if usage and goes_on else None
        self._estimate(turn, now)

    def next_check(self, now: float) -> float | None:
        """None while nobody waits."""
        if not self._busy:
            return None
        # A line that has room already is waiting for a step to end.
        moments = (self._room_at(line, now) for line in self._busy.values())
        return min((now + _LONGEST_SLEEP_SECONDS, *(moment for moment in moments if moment > now)))

    def first_byte(self, turn: Turn, now: float) -> None:
        assert turn.assignment
        self._pool.first_byte(turn.assignment, now)
        line = self._line(turn.replica)
        line.backlog.prefilled(turn.assignment, now)
        if turn.standing.streams:
            line.stepper.first_byte(turn.assignment.work, now - turn.assignment.started)

    def finish(self, turn: Turn, usage: Usage | None, failed: bool, now: float) -> None:
        if turn.step:
            self._end_step(turn, None, now)
        if turn.assignment is None:
            self._leave(turn)
            return
        backlog = self._line(turn.replica).backlog
        if usage is not None:
            read = usage.read_tokens
            cold = turn.assignment.work if read is None else usage.input_tokens - read
            backlog.answered(turn.assignment, cold, usage.output_tokens, now)
        backlog.ended(turn.assignment, now)
        self._pool.finish(turn.assignment, usage, failed, now)

    def _line(self, replica: Replica) -> _Line:
        if (line := self._lines.get(replica)) is None:
            in_use = (each for each in self._lines if each in self._pool.replicas or each.load)
            self._lines = {each: self._lines[each] for each in in_use}
            line = self._lines[replica] = _Line(replica)
        return line

    def _is_ordered(self, line: _Line) -> bool:
        """Several engines behind one URL have a queue and a cache each, which one line cannot stand for."""
        pool = self._pool
        return pool.settings.queue != "arrival" and pool.capped and not line.replica.has_several_engines

    def _room_at(self, line: _Line, now: float) -> float:
        if not self._is_ordered(line):
            return -math.inf
        return line.backlog.room_at(self._pool.settings.prefill_lead_seconds, _FEWEST_LEAD_TOKENS, now)

    def _pick(self, line: _Line, now: float) -> Turn | None:
        oldest = next((turn for turn in line.turns if not turn.step), None)
        if oldest and now - oldest.arrived >= self._pool.settings.queue_seconds:
            return oldest
        if self._room_at(line, now) > now:
            return None
        for turn in line.turns:
            if now - turn.estimated_at >= _ESTIMATE_SECONDS:
                self._estimate(turn, now)
        return line.next(now)

    def _next_cut(self, turn: Turn, line: _Line, now: float) -> Cut | None:
        request, rate, settings = turn.request, line.backlog.rate, self._pool.settings
        if not (request and rate and turn.standing.may_step and settings.queue_step_seconds):
            return None
        if turn.stepped is None or now - turn.arrived >= settings.queue_seconds or not self._is_ordered(line):
            return None
        uncached = self._pool.uncached(turn.replica, request, turn.tokens, turn.home)
        size = line.stepper.size(uncached, rate, settings.queue_step_seconds, now)
        if not size or line.backlog.lanes.tokens > size:
            return None  # Nobody would pass it, or they can as it is.
        stop = turn.tokens - uncached + (line.stepper.trial_size(settings.queue_step_seconds) or size)
        return cut_at(request.tokens, stop) if stop < request.tokens[-1] else None

    def _send_step(self, turn: Turn, cut: Cut, line: _Line, now: float) -> None:
        assert turn.request
        self._estimate(turn, now)
        work = max(1, cut.tokens - turn.cached)
        turn.step = cut, self._pool.assign_part(turn.replica, turn.request, cut, work, now)
        line.backlog.sent(turn.step[1], True, now)
        turn.step_is_trial = line.stepper.trial_size(self._pool.settings.queue_step_seconds) > 0
        turn.step_work += work
        self._estimate(turn, now)

    def _end_step(self, turn: Turn, usage: Usage | None, now: float) -> None:
        assert turn.step
        (cut, assignment), turn.step = turn.step, None
        line = self._line(turn.replica)
        if usage is not None:
            line.backlog.prefilled(assignment, now)
            line.stepper.first_byte(assignment.work, now - assignment.started)
            if usage.read_tokens is not None and usage.input_tokens:
                cold = cut.tokens * (1 - usage.read_tokens / usage.input_tokens)
                line.stepper.timed(cold, now - assignment.started, now)
        line.backlog.ended(assignment, now)
        self._pool.finish(assignment, usage, False, now)

    def _estimate(self, turn: Turn, now: float) -> None:
        uncached = self._pool.uncached(turn.replica, turn.request, turn.tokens, turn.home)
        turn.replica.waiting_tokens += uncached - turn.uncached
        turn.uncached, turn.estimated_at = uncached, now

    def _join(self, turn: Turn, now: float) -> None:
        line = self._busy[turn.replica] = self._line(turn.replica)
        line.turns[turn] = None
        turn.replica.waiting += 1
        self._estimate(turn, now)

    def _leave(self, turn: Turn) -> None:
        replica = turn.replica
        line = self._busy[replica]
        del line.turns[turn]
        replica.waiting -= 1
        replica.waiting_tokens -= turn.uncached
        turn.uncached = 0
        if not line.turns:
            line.debts.clear()
            del self._busy[replica]

    def _route_again(self, replica: Replica, now: float) -> None:
        """Those who wait for a replica that was ejected or removed lose nothing but their cache."""
        for turn in [turn for turn in self._busy[replica].turns if not turn.step]:
            self._leave(turn)
            turn.stepped = None if turn.stepped is None else 0
            turn.replica = self._pool.choose(turn.request, now, turn.home, turn.avoid)
            self._join(turn, now)
        for line in self._busy.values():
            line.turns = dict.fromkeys(sorted(line.turns, key=lambda turn: turn.arrived))

    def _send(self, turn: Turn, line: _Line, now: float) -> None:
        turn.assignment = self._pool.assign(turn.replica, turn.request, turn.tokens, now, turn.home)
        line.backlog.sent(turn.assignment, turn.standing.streams, now)
