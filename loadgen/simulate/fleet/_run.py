"""A trace on simulated replicas on a virtual clock, with the gateway's own routing, queue and refills."""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from loadgen.provider.cache import LruCache
from loadgen.reports import Arm, ArmTally
from loadgen.simulate.fleet._setup import FleetSetup
from loadgen.simulate.fleet.engine import TIERS, Caches, SimulatedReplica
from loadgen.traces import Trace, TraceRequest
from loadgen.traces._pacing import pacing_of
from policies.events import CacheTerms, Headroom, Lane, Ledger, Request, Usage
from policies.routing._queue import PoolQueue, Standing, Turn
from policies.routing._steps import Cut, without_steps
from policies.routing.pool import ReplicaPool
from policies.routing.refills import CANDIDATES, Refill, RefillPlanner
from policies.routing.replica import Replica
from policies.routing.settings import PoolSettings, QueueOrder, Routing
from policies.warmer import Settings, Visit, Warmer

ENGINE_TERMS = CacheTerms(ttl=None, read_price=0.0, write_price=1.0, min_tokens=0, output_price=0.0)
DOWN_SECONDS = 30.0
BATCH_TOKENS = 2_048
"""A cancelled warm still ends the batch that it is in."""
STEP_SECONDS = 0.2
"""What an engine loses on each step: reading the prompt again, one token of output, and a round trip."""
_TICK_SECONDS = 0.25
_LONG_QUIET_SECONDS = 60.0
_UNLIMITED = Headroom(math.inf, math.inf, math.inf, math.inf)


class _Prompt:
    size = 0

    def cut(self, links: int) -> "_Prompt":
        return self


class _Job(Struct, eq=False):
    position: int
    row: TraceRequest
    request: Request
    arrived: float
    visit: Visit | None = None
    turn: Turn | None = None
    read: list[int] = []
    """Tokens from each tier, once its prefill has begun."""
    is_step: bool = False
    stepped: int = 0
    """Tokens that its steps prefilled. It reads them, but they are no hits."""


class FleetRun:
    """One arm. The gateway's side and the engines' side meet only in what a real gateway would see."""

    def __init__(
        self, trace: Trace, policy: str, routing: Routing, queue: QueueOrder, setup: FleetSetup
    ) -> None:
        self._trace, self._setup = trace, setup
        self._pacing = pacing_of(trace.requests)
        self._unended = len(trace.requests)
        self._waiting: dict[Turn, _Job] = {}
        self._next_check = math.inf
        self._now = 0.0
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._lanes: dict[str, Lane] = {}
        self._sessions: dict[Hashable, int] = {}
        self._tally = ArmTally(policy)
        self._tiers: Counter[str] = Counter()
        self._warmer = Warmer(Settings(policy=policy))
        settings = PoolSettings(
            routing=routing,
            queue=queue,
            queue_step_seconds=setup.step_seconds,
            max_in_flight=len(trace.requests),
            cache_tokens=setup.cache_tokens,
            host_tier_tokens=setup.host_tokens,
            shared_tier_tokens=setup.shared_tokens,
        )
        self._pool = ReplicaPool([f"replica-{number}" for number in range(setup.replicas)], settings)
        self._queue = PoolQueue(self._pool)
        self._planner = RefillPlanner(self._pool)
        shared = LruCache(setup.shared_tokens), LruCache(setup.shared_tokens)
        self._engines: dict[Replica, SimulatedReplica[_Job]] = {
            replica: SimulatedReplica(*(Caches(setup.cache_tokens, setup.host_tokens, s) for s in shared))
            for replica in self._pool.replicas
        }
        self._refills: dict[Replica, tuple[Refill, float]] = {}
        self._unused: dict[Replica, Counter[tuple[int, int]]] = {r: Counter() for r in self._pool.replicas}
        """Warms that no request has profited from yet, by their length and last link."""

    def run(self) -> Arm:
        for position in self._pacing.by_the_clock:
            self._at(self._trace.requests[position].at, partial(self._arrive, position))
        for moment, replica in zip(sorted(self._setup.restarts), itertools.cycle(self._pool.replicas)):
            self._at(moment, partial(self._go_down, replica))
        if self._warmer.policy.warms:
            self._at(0.0, self._tick)
        while self._events:
            self._now, _, event = heapq.heappop(self._events)
            event()
        arm = self._tally.arm(wasted_writes=sum(warms.total() for warms in self._unused.values()))
        arm.hits_by_tier = dict(+self._tiers)
        return arm

    def _at(self, moment: float, event: Callable[[], None]) -> None:
        heapq.heappush(self._events, (moment, next(self._order), event))

    def _arrive(self, position: int) -> None:
        row = self._trace.requests[position]
        if row.model not in self._lanes:
            self._lanes[row.model] = Lane("default", "default", row.model, "", ENGINE_TERMS)
        request = Request(self._lanes[row.model], row.chain, row.tokens, row.opening, _Prompt())
        self._route(_Job(position, row, request, self._now))

    def _route(self, job: _Job) -> None:
        session = self._sessions.setdefault(job.row.thread and job.row.thread[0], len(self._sessions))
        standing = Standing(self._setup.streams, tenant=str(session % self._setup.tenants), may_step=True)
        job.turn = turn = self._queue.arrive(job.request, job.row.input_tokens, standing, self._now)
        if turn.assignment:
            self._send(job, turn.replica)
        else:
            self._waiting[turn] = job
            self._send_due()

    def _send_due(self) -> None:
        for turn in self._queue.due(self._now):
            if turn.step:
                self._send_step(self._waiting[turn], turn.step[0], turn.replica)
            else:
                self._send(self._waiting.pop(turn), turn.replica)
        moment = self._queue.next_check(self._now)
        if moment is not None and not self._now < self._next_check <= moment:
            self._next_check = max(moment, self._now)
            self._at(self._next_check, partial(self._check, self._next_check))

    def _check(self, moment: float) -> None:
        if moment == self._next_check:
            self._send_due()

    def _send(self, job: _Job, replica: Replica) -> None:
        job.visit = job.visit or self._warmer.started(job.request, self._now)
        job.visit.replica = replica.url
        self._cancel_refill(replica)
        engine = self._engines[replica]
        if engine.up:
            engine.queue.append(job)
            self._start_prefill(engine)
        else:
            self._tally.failures += 1
            self._end(job, None)

    def _send_step(self, job: _Job, cut: Cut, replica: Replica) -> None:
        whole = cut.links - (cut.part < 1)
        row = replace(
            job.row,
            input_tokens=cut.tokens,
            output_tokens=0,
            chain=job.row.chain[:whole],
            tokens=job.row.tokens[:whole],
        )
        self._cancel_refill(replica)
        engine = self._engines[replica]
        if engine.up:
            engine.queue.append(replace(job, row=row, is_step=True))
            self._start_prefill(engine)
        else:
            assert job.turn
            self._queue.step_ended(job.turn, None, self._now)

    def _stepped(self, engine: SimulatedReplica[_Job], step: _Job, read: int) -> None:
        assert step.turn
        del engine.decoding[step]
        self._waiting[step.turn].stepped += step.row.input_tokens - read
        self._queue.step_ended(step.turn, Usage(step.row.input_tokens, read_tokens=read), self._now)

    def _seconds(self, tokens: int, read: Sequence[int]) -> float:
        loaded = sum(read[1:]) * self._pool.settings.tier_cost
        return (max(0, tokens - sum(read)) + loaded) / self._setup.prefill_rate

    def _start_prefill(self, engine: SimulatedReplica[_Job]) -> None:
        if engine.is_prefilling or not engine.queue:
            return
        job, rows = engine.queue[0], [each.row for each in engine.decoding]
        if (
            rows
            and sum(row.input_tokens + row.output_tokens for row in (*rows, job.row)) > engine.caches.size
        ):
            return
        engine.is_prefilling = True
        job.read = read = engine.caches.read(job.row.chain, job.row.tokens)
        engine.busy_until = max(self._now, engine.busy_until) + self._seconds(job.row.input_tokens, read)
        engine.busy_until += STEP_SECONDS * job.is_step
        self._at(engine.busy_until, partial(self._prefilled, engine, job, read))

    def _prefilled(self, engine: SimulatedReplica[_Job], job: _Job, read: list[int]) -> None:
        if job.read is not read:
            return  # A restart sent it elsewhere.
        assert job.turn
        row = engine.queue.popleft().row
        engine.is_prefilling = False
        rescued = max(0, sum(read) - sum(engine.without_warms.read(row.chain, row.tokens)))
        for caches in (engine.caches, engine.without_warms):
            for other in engine.decoding:  # Which keeps them from being evicted.
                caches.touch(other.row.chain, other.row.tokens)
            caches.set_aside(sum(each.row.output_tokens for each in (*engine.decoding, job)))
            caches.write(row.chain, row.tokens)
        engine.decoding[job] = None
        if job.is_step:
            self._stepped(engine, job, sum(read))
        else:
            if self._setup.streams:
                self._queue.first_byte(job.turn, self._now)
            answer = partial(self._answered, engine, job, read, rescued, self._now - job.arrived)
            self._at(self._now + row.output_tokens / self._setup.decode_rate, answer)
        self._start_prefill(engine)
        self._send_due()

    def _answered(
        self, engine: SimulatedReplica[_Job], job: _Job, read: list[int], rescued: int, first_token: float
    ) -> None:
        if job.read is not read:
            return
        assert job.turn
        row = job.row
        del engine.decoding[job]
        for caches in (engine.caches, engine.without_warms):
            caches.touch(row.chain, row.tokens)
            caches.set_aside(sum(each.row.output_tokens for each in engine.decoding))
        if rescued:
            unused = self._unused[job.turn.replica]
            for links, link in [key for key in unused if key[0] <= len(row.chain)]:
                if row.chain[links - 1] == link and row.tokens[links - 1] <= sum(read):
                    del unused[links, link]
        usage = Usage(row.input_tokens, row.output_tokens, min(sum(read), row.input_tokens), stop=row.stop)
        own = without_steps(usage, job.stepped)
        self._tally.request(job.arrived, own, ENGINE_TERMS, rescued_tokens=rescued)
        self._tally.first_token_seconds.append(first_token)
        self._tiers.update(dict(zip(TIERS, [max(0, read[0] - job.stepped), *read[1:]], strict=True)))
        self._end(job, usage)
        self._start_prefill(engine)
        self._send_due()

    def _end(self, job: _Job, usage: Usage | None) -> None:
        assert job.turn and job.visit
        self._queue.finish(job.turn, usage, usage is None, self._now)
        own = usage and without_steps(usage, job.stepped)
        self._warmer.finished(job.visit, own, self._now, ok=usage is not None)
        self._unended -= 1
        for position, pause in self._pacing.followers.get(job.position, ()):
            self._at(self._now + pause, partial(self._arrive, position))

    def _go_down(self, replica: Replica) -> None:
        """What it was serving starts again elsewhere, as a client or the gateway would retry it."""
        engine = self._engines[replica]
        self._cancel_refill(replica)
        steps = [job for job in engine.queue if job.is_step]
        jobs = [job for job in (*engine.decoding, *engine.queue) if not job.is_step]
        engine.go_down(self._now)
        replica.probe_failed(down=True)
        self._at(self._now + DOWN_SECONDS, partial(self._come_up, replica))
        for step in steps:
            assert step.turn
            step.read = []
            self._queue.step_ended(step.turn, None, self._now)
        for job in jobs:
            assert job.turn
            job.read = []
            self._queue.finish(job.turn, None, True, self._now)
        for job in jobs:
            self._route(job)
        self._send_due()

    def _come_up(self, replica: Replica) -> None:
        self._engines[replica].up = True
        replica.probe_passed()

    def _tick(self) -> None:
        self._warmer.refreshes(self._now, lambda _: _UNLIMITED, lambda _: Ledger())
        self._refill(self._pool.replicas)
        if self._unended:
            # In a long quiet spell all is long since refilled, and ticks would only take time.
            long_quiet = self._now - self._pool.last_finish > _LONG_QUIET_SECONDS and not self._refills
            self._at(max(self._now, self._events[0][0] if long_quiet else 0) + _TICK_SECONDS, self._tick)

    def _refill(self, replicas: Sequence[Replica]) -> None:
        idle = [replica for replica in replicas if self._planner.wants(replica, self._now)]
        hottest = self._warmer.hottest(self._now, CANDIDATES) if idle else []
        for replica in idle if hottest else ():
            if step := self._planner.start(replica, hottest, self._now):
                engine, warm = self._engines[replica], step.warm
                read = engine.caches.read(warm.chain, warm.tokens)
                engine.busy_until = self._now + self._seconds(warm.tokens[-1], read)
                self._refills[replica] = step, self._now
                self._at(engine.busy_until, partial(self._refilled, step, sum(read)))

    def _refilled(self, step: Refill, read: int) -> None:
        replica, warm = step.ticket.replica, step.warm
        if replica not in self._refills or self._refills[replica][0] is not step:
            return
        _, started = self._refills.pop(replica)
        if whole := len(warm.chain) - (warm.part < 1):
            self._engines[replica].caches.write(warm.chain[:whole], warm.tokens[:whole])
        usage = Usage(warm.tokens[-1], read_tokens=read)
        self._planner.finish(step, usage, self._now)
        self._book_warm(step, usage, started)
        self._warmer.warmed(warm, usage, started, self._now)
        self._refill([replica])

    def _cancel_refill(self, replica: Replica) -> None:
        if replica not in self._refills:
            return
        step, started = self._refills.pop(replica)
        engine, rate = self._engines[replica], self._setup.prefill_rate
        batch_seconds = BATCH_TOKENS / rate
        batches = math.floor((self._now - started) / batch_seconds) + 1
        engine.busy_until = min(engine.busy_until, started + batches * batch_seconds)
        self._planner.cancel(step)
        self._warmer.cancelled(step.warm, self._now)
        self._book_warm(step, Usage(round((engine.busy_until - started) * rate), read_tokens=0), started)

    def _book_warm(self, step: Refill, usage: Usage, started: float) -> None:
        warm = step.warm
        self._tally.warm(started, usage, ENGINE_TERMS, continues=warm.continues)
        # A refill is one warm, which was of use if its first step was.
        self._unused[step.ticket.replica][len(warm.chain), warm.chain[-1]] += not warm.continues
