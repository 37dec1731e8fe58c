import math
import random

import pytest

from policies.events import Usage
from policies.routing._queue import PoolQueue, Standing
from policies.routing.pool import ReplicaPool
from policies.routing.settings import PoolSettings
from tests.policies.fleet.traffic import request

RATE = 1000
STEPPED = Standing(may_step=True)


class Desk:
    """A queue whose replicas have shown their rate, and have a history of 5,000 tokens cached."""

    def __init__(self, replicas=1, **settings):
        settings = PoolSettings(cache_tokens=10**6, **settings)
        self.pool = ReplicaPool([f"r{number}" for number in range(replicas)], settings)
        self.queue, self.now, self.turns = PoolQueue(self.pool), 0.0, 0
        self.answer(self.arrive(("history", 5000)))

    def arrive(self, *parts, standing=None):
        sent = request(*parts, opening=1)
        return self.queue.arrive(sent, sent.tokens[-1], standing or Standing(), self.now)

    def cold(self, tokens, **standing):
        self.turns += 1
        return self.arrive((f"cold {self.turns}", tokens), standing=Standing(**standing))

    def hit(self):
        self.turns += 1
        return self.arrive(("history", 5000), (f"turn {self.turns}", 600))

    def answer(self, turn):
        work = turn.assignment.work
        self.now += work / RATE
        self.queue.first_byte(turn, self.now)
        self.queue.finish(turn, Usage(turn.tokens, read_tokens=turn.tokens - work), False, self.now)

    def step(self, turn, read=None):
        cut, assignment = turn.step
        self.now += assignment.work / RATE
        usage = Usage(cut.tokens, read_tokens=cut.tokens - assignment.work if read is None else read)
        self.queue.step_ended(turn, usage, self.now)

    def order_after(self, running):
        """Answers each request in turn. Returns them in the order in which they were sent."""
        order = [running]
        for turn in order:
            self.step(turn) if turn.step else self.answer(turn)
            order += self.queue.due(self.now)
        return order[1:]


def test_a_cached_turn_overtakes_cold_requests():
    desk = Desk()
    running, cold, hit = desk.cold(9000), desk.cold(9000), desk.hit()
    assert desk.order_after(running) == [hit, cold]


def test_in_order_of_arrival_nothing_waits():
    desk = Desk(queue="arrival")
    assert all(turn.assignment for turn in (desk.cold(9000), desk.cold(9000), desk.hit()))


def test_short_requests_go_together_until_the_engine_has_its_lead():
    desk = Desk(prefill_lead_seconds=0.5)
    assert [desk.cold(100).assignment is not None for _ in range(7)] == [True] * 6 + [False]


@pytest.mark.parametrize(("waited", "goes_first"), [(10, False), (280, True)])
def test_a_cold_request_ages(waited, goes_first):
    desk = Desk()
    running, cold = desk.cold(300_000), desk.cold(9000)
    desk.now += waited
    desk.hit()
    assert (desk.order_after(running)[0] is cold) == goes_first


def test_priority_comes_before_the_cache():
    desk = Desk()
    running, hit, urgent = desk.cold(9000), desk.hit(), desk.cold(9000, priority=0)
    assert desk.order_after(running) == [urgent, hit]


def test_a_tenant_with_many_requests_gets_only_its_share():
    desk = Desk()
    running = desk.cold(9000)
    for tenant, weight in (("flood", 1), ("heavy", 2)):
        for _ in range(20):
            desk.cold(1000, tenant=tenant, weight=weight)
    first = [turn.standing.tenant for turn in desk.order_after(running)[:12]]
    assert (first.count("flood"), first.count("heavy")) == (4, 8)


def test_an_agent_that_is_its_own_tenant_does_not_wait_behind_all_after_a_cold_turn():
    desk = Desk()
    running, first = desk.cold(9000), desk.arrive(("mine", 8000), standing=Standing(tenant="agent"))
    for number in range(5):
        desk.cold(9000, tenant=f"other {number}")
    desk.answer(running)
    assert desk.queue.due(desk.now) == [first]
    desk.answer(first)
    (other,) = desk.queue.due(desk.now)
    second = desk.arrive(("mine", 8000), ("more", 600), standing=Standing(tenant="agent"))
    assert desk.order_after(other)[0] is second


def test_a_stream_of_new_tenants_does_not_starve_one_that_has_been_served():
    desk = Desk()
    running, old = desk.cold(9000), [desk.cold(1000, tenant="old") for _ in range(3)]
    order = []
    for number in range(12):
        desk.cold(1000, tenant=f"new {number}"), desk.cold(1000, tenant=f"newer {number}")
        desk.answer(running)
        (running,) = desk.queue.due(desk.now)
        order.append(running)
    assert old[1] in order


def test_at_its_bound_a_request_is_sent_whatever_the_engine_has():
    desk = Desk(queue_seconds=30)
    desk.cold(10**6)
    waiting = desk.cold(9000)
    assert desk.queue.due(desk.now + 29) == []
    assert desk.queue.due(desk.now + 30) == [waiting]


def test_requests_that_never_begin_to_answer_do_not_block_the_replica():
    desk = Desk()
    desk.cold(500), desk.cold(600)
    waiting = desk.cold(500)
    assert desk.queue.due(desk.now + 3) == []
    desk.now += 15
    assert desk.queue.due(desk.now) == [waiting]
    desk.answer(waiting)
    assert desk.cold(500).assignment


def test_replies_that_are_not_streamed_wait_only_once_they_have_shown_a_rate():
    desk, chance = Desk(), random.Random(1)
    together = [desk.cold(9000, streams=False) for _ in range(3)]
    assert all(turn.assignment for turn in together)
    for turn in together:
        desk.queue.finish(turn, None, False, desk.now)
    for _ in range(20):
        turn, output = desk.cold(chance.randrange(500, 5000), streams=False), chance.randrange(500)
        desk.now += turn.tokens / RATE + output / 50
        desk.queue.finish(turn, Usage(turn.tokens, output, 0), False, desk.now)
    desk.cold(9000, streams=False)
    waiting = desk.cold(9000, streams=False)
    assert desk.queue.due(desk.now + 8) == []
    assert desk.queue.due(desk.now + 9) == [waiting]


def test_those_who_wait_for_an_ejected_replica_move():
    desk = Desk(replicas=2)
    running, waiting = desk.arrive(("history", 5000), ("long", 3000)), desk.hit()
    assert (waiting.replica, waiting.assignment) == (running.replica, None)
    running.replica.probe_failed(down=True)
    assert desk.queue.due(desk.now) == [waiting]
    assert waiting.replica is not running.replica


def busy_desk(**settings):
    desk = Desk(**settings)
    for _ in range(30):
        desk.answer(desk.hit())
    return desk


def test_a_hit_passes_between_the_steps_of_a_cold_prompt_and_another_cold_one_does_not():
    desk = busy_desk()
    long = desk.arrive(("long", 20_000), standing=STEPPED)
    assert desk.queue.due(desk.now) == [long]
    other, hit = desk.cold(30_000), desk.hit()
    order = desk.order_after(long)
    assert (order[0], order[-1]) == (hit, other)
    assert order.count(long) > 5


@pytest.mark.parametrize("tenant", ["", "another"])
def test_late_in_its_steps_a_short_hit_still_passes_and_a_long_cold_prompt_does_not(tenant):
    desk = busy_desk()
    desk.answer(desk.arrive(("brief", 500)))
    long = desk.arrive(("long", 20_000), standing=STEPPED)
    desk.cold(30_000, tenant=tenant)
    while long.cached < 14_000:
        assert desk.queue.due(desk.now) == [long]
        desk.step(long)
    hit = desk.arrive(("brief", 500), ("question", 20))
    assert desk.queue.due(desk.now)[0] is hit


def test_short_hits_that_share_a_batch_do_not_open_the_engine_to_cold_prompts():
    """Each batch takes 0.8 s, as on a CPU, so two hits are no slower than one."""
    desk = Desk()
    for together in [1] * 200 + [2] * 3:
        hits = [desk.arrive(("history", 5000), ((desk.now, n), 20)) for n in range(together)]
        desk.now += 0.8 - 20 / RATE
        for hit in hits:
            desk.answer(hit)
    long = desk.arrive(("long", 20_000), standing=STEPPED)
    assert desk.queue.due(desk.now) == [long]
    assert long.step
    desk.queue.finish(long, None, False, desk.now)
    assert [desk.cold(9000).assignment is not None for _ in range(2)] == [True, False]


@pytest.mark.parametrize("desk", [Desk, lambda: busy_desk(queue_step_seconds=0)])
def test_a_prompt_goes_whole_where_nobody_would_pass_or_steps_are_off(desk):
    assert desk().arrive(("long", 20_000), standing=STEPPED).assignment


def ask_often(desk, times, tokens, seconds):
    for _ in range(times):
        question = desk.arrive(("history", 5000), (desk.now, tokens))
        desk.now += seconds - tokens / RATE
        desk.answer(question)


def steps_of(desk, tokens, round_trip, rate):
    """The seconds of each step of a cold prompt, and of the request that follows them."""
    long, steps = desk.arrive(("long", tokens), standing=STEPPED), []
    while desk.queue.due(desk.now) and long.step:
        work = long.step[1].work
        steps.append(round_trip + work / rate)
        desk.now += steps[-1] - work / RATE
        desk.step(long)
    return [*steps, round_trip + long.assignment.work / rate]


@pytest.mark.parametrize("question_tokens", [30, 600, 4000])
@pytest.mark.parametrize(("round_trip", "most_times_as_long"), [(0.05, 1.1), (0.2, 1.35), (1.5, 4)])
def test_steps_grow_past_a_rate_that_was_mostly_round_trips(question_tokens, round_trip, most_times_as_long):
    desk, rate, tokens = Desk(), 20_000, 100_000
    ask_often(desk, 3000, question_tokens, round_trip + question_tokens / rate)
    *steps, last = steps_of(desk, tokens, round_trip, rate)
    assert sum(steps) + last < most_times_as_long * (round_trip + tokens / rate)
    assert 0.5 < max(steps) / max(1.5, 2 * round_trip) < 1.01


@pytest.mark.parametrize("turn_tokens", [600, 4000])
@pytest.mark.parametrize(("stalled_questions", "turns"), [(0, 100), (1, 100), (8, 300)])
def test_neither_prefill_nor_an_old_stall_is_taken_for_a_round_trip(turn_tokens, stalled_questions, turns):
    desk = Desk()
    ask_often(desk, stalled_questions, 30, 15)
    ask_often(desk, turns, turn_tokens, turn_tokens / RATE)
    *steps, _ = steps_of(desk, 40_000, 0, RATE)
    assert max(steps) == pytest.approx(1.5, abs=0.01)


@pytest.mark.parametrize("is_overtaken", [False, True])
def test_a_trial_step_that_was_cached_ends_no_steps_but_a_full_one_does(is_overtaken):
    desk = Desk()
    ask_often(desk, 100, 4000, 4)
    long, works = desk.arrive(("long", 40_000), standing=STEPPED), []
    while desk.queue.due(desk.now) and long.step:
        works.append(long.step[1].work)
        if is_overtaken and len(works) == 1:
            question = desk.arrive(("history", 5000), ("question", 30))
            assert desk.queue.due(desk.now) == [question]
            desk.answer(question)
        desk.step(long, read=long.step[0].tokens)
    assert works == pytest.approx([128, 1500], abs=1)


def test_steps_stop_when_one_is_not_read_by_the_next():
    desk = busy_desk()
    long = desk.arrive(("long", 20_000), standing=STEPPED)
    for _ in range(2):
        assert desk.queue.due(desk.now) == [long]
        desk.step(long, read=0)
    assert desk.queue.due(desk.now) == [long]
    assert long.assignment
    desk.queue.finish(long, None, False, desk.now)
    assert desk.arrive(("another", 20_000), standing=STEPPED).assignment


@pytest.mark.parametrize("seed", range(20))
def test_whatever_happens_every_request_is_sent_once_and_all_returns_to_zero(seed):
    chance, desk = random.Random(seed), busy_desk(replicas=3, queue_seconds=60)
    queue, live, sent = desk.queue, [], []
    for _ in range(400):
        desk.now += chance.expovariate(2)
        action = chance.random()
        if action < 0.35:
            standing = Standing(chance.random() < 0.7, chance.randrange(3), chance.choice("ab"), 1, True)
            parts = [("history", 5000)] * chance.randrange(2) + [(action, chance.choice((50, 900, 20_000)))]
            live.append(desk.arrive(*parts, standing=standing))
            sent += live[-1:] * bool(live[-1].assignment)
        elif action < 0.38:
            replica = chance.choice(desk.pool.replicas)
            replica.probe_failed(down=True) if replica.passes_probes else replica.probe_passed()
        elif live:
            turn = chance.choice(live)
            if turn.step and action < 0.9:
                desk.step(turn) if action < 0.8 else queue.step_ended(turn, None, desk.now)
            elif turn.assignment and action < 0.8:
                desk.answer(live.pop(live.index(turn)))
            elif action > 0.9:
                queue.finish(live.pop(live.index(turn)), None, action > 0.97, desk.now)
        sent += [turn for turn in queue.due(desk.now) if turn.assignment]
        assert all(turn.assignment or turn.step or desk.now - turn.arrived < 60 for turn in live)
        assert (queue.next_check(desk.now) or math.inf) > desk.now
    assert len(sent) == len(set(sent)) > 50
    for turn in live:
        queue.finish(turn, None, False, desk.now)
    assert queue.next_check(desk.now) is None
    assert {(r.load, r.queued_tokens, r.waiting_tokens) for r in desk.pool.replicas} == {(0, 0, 0)}


def test_a_cold_request_goes_where_it_evicts_what_has_been_idle_longest():
    pool = ReplicaPool(["a", "b"], PoolSettings(cache_tokens=10_000))
    for replica, used_at in zip(pool.replicas, (600.0, 0.0), strict=True):
        full = request((replica.url, 10_000))
        pool.finish(pool.assign(replica, full, 10_000, used_at), None, False, used_at)
        pool.finish(pool.assign(replica, full, 10_000, used_at), Usage(10_000, read_tokens=0), False, used_at)
    assert {pool.choose(request((number, 4000)), 601.0).url for number in range(4)} == {"b"}
