"""The queue must keep busy whatever is behind a URL, and not only one engine that prefills in order."""

import heapq
import itertools
import random

import pytest

from policies.events import Usage
from policies.routing._queue import PoolQueue, Standing
from policies.routing.pool import ReplicaPool
from policies.routing.replica import Telemetry
from policies.routing.settings import PoolSettings
from tests.policies.fleet.traffic import request

RATE, CLIENTS = 10_000, 32
MIXED = (200, 200, 1000, 8000, 20_000, 50_000)


class Site:
    """Clients that each send their next request at once, to engines that are given them evenly."""

    def __init__(self, order, sizes, engines=1, latency=0.02, streams=True, readings=()):
        pool = ReplicaPool(["url"], PoolSettings(queue=order))
        for reading in readings:
            pool.replicas[0].observe(reading)
        self.queue, self.now, self.answered, self.most_in_hand = PoolQueue(pool), 0.0, 0, 0
        self._sizes, self._latency, self._standing = sizes, latency, Standing(streams)
        self._free_at, self._ends = [0.0] * engines, []
        self._draw, self._numbers = random.Random(1), itertools.count()

    def tokens_a_second(self, requests=1500):
        """After a quiet start, in which the gateway times some requests one by one."""
        for _ in range(12):
            self._ask()
            self._next_answer()
        began, tokens = self.now, 0
        for _ in range(CLIENTS):
            self._ask()
        for _ in range(requests):
            tokens += self._next_answer()
            self._ask()
        return tokens / (self.now - began)

    def _ask(self):
        sent = request((next(self._numbers), self._draw.choice(self._sizes)))
        turn = self.queue.arrive(sent, sent.tokens[-1], self._standing, self.now)
        self._send([turn] if turn.assignment else self.queue.due(self.now))

    def _send(self, turns):
        for turn in turns:
            done = max(self.now, self._free_at[0]) + turn.tokens / RATE
            heapq.heapreplace(self._free_at, done)
            heapq.heappush(self._ends, (done + self._latency, next(self._numbers), turn))
        self.most_in_hand = max(self.most_in_hand, sum(end[2].tokens > RATE for end in self._ends))

    def _next_answer(self):
        while (check := self.queue.next_check(self.now)) is not None and check < self._ends[0][0]:
            self.now = check
            self._send(self.queue.due(self.now))
        self.now, _, turn = heapq.heappop(self._ends)
        if self._standing.streams:
            self.queue.first_byte(turn, self.now)
        self.queue.finish(turn, Usage(turn.tokens, read_tokens=0), False, self.now)
        self._send(self.queue.due(self.now))
        return turn.tokens


def share_of_arrival(*arguments, **more):
    ours, arrival = (
        Site(order, *arguments, **more).tokens_a_second() for order in ("cache-aware", "arrival")
    )
    return ours / arrival


@pytest.mark.parametrize(
    ("sizes", "engines", "latency"),
    [
        (MIXED, 1, 0.02),
        (MIXED, 8, 0.02),
        ((8000, 9000, 10_000), 8, 0.02),
        ((30,), 1, 0.02),
        ((30,), 1, 1.0),
        ((1000,), 1, 1.0),
    ],
)
def test_streams_keep_their_throughput(sizes, engines, latency):
    assert share_of_arrival(sizes, engines, latency) > 0.95


def test_a_first_byte_that_always_takes_seconds_costs_only_the_time_to_learn_it():
    assert share_of_arrival((100, 500, 2000), latency=2.0) > 0.8


def test_one_engine_that_serves_in_order_is_still_given_little_ahead():
    site = Site("cache-aware", MIXED)
    site.tokens_a_second()
    assert site.most_in_hand == 2


@pytest.mark.parametrize(
    ("readings", "is_held"),
    [
        ([Telemetry(0, has_several_engines=True), Telemetry()], False),
        ([Telemetry(0, started=started) for started in (1, 2, 1)], False),
        ([Telemetry(0, started=started) for started in (1, 2, 2)], True),
        ([Telemetry(0, started=started) for started in (1, 2, 1, *[2] * 300)], False),
        ([Telemetry(0, started=started) for started in (1, 2, 1, *[2] * 301)], True),
    ],
)
def test_nothing_is_held_for_a_url_whose_telemetry_shows_several_engines(readings, is_held):
    share = share_of_arrival(MIXED, 8, streams=False, readings=readings)
    assert share < 0.5 if is_held else share == 1
