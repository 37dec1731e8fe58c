import weakref

import pytest
from msgspec.structs import replace

from policies.events import Usage
from policies.warmer import Settings, Warmer
from tests.policies.fleet.traffic import request

TOKENS = 20_000


class Engine:
    def __init__(self, policy="learned"):
        self.warmer, self.now, self.asked = Warmer(Settings(policy=policy)), 0.0, 0
        self.ask(0), self.ask(TOKENS), self.ask(TOKENS)

    def ask(self, read, replica="a"):
        self.now, self.asked = self.now + 1, self.asked + 1
        visit = self.warmer.started(request(("system", TOKENS), (self.asked, 10)), self.now)
        visit.replica = replica
        return self.warmer.finished(visit, Usage(TOKENS + 10, read_tokens=read), self.now, ok=True)

    def refill(self, steps=((TOKENS, 0),), replica="a"):
        """Each step is its size and what it read."""
        (warm,) = self.warmer.hottest(self.now, 1)
        for number, (size, read) in enumerate(steps):
            step = replace(warm, replica=replica, continues=number > 0)
            self.warmer.warmed(step, Usage(size, read_tokens=read), self.now, self.now)

    @property
    def may_evict(self):
        return self.warmer.hottest(self.now, 1)[0].may_evict


@pytest.mark.parametrize(
    ("policy", "read", "goes_on"), [("learned", TOKENS, True), ("learned", 0, False), ("fixed", 0, True)]
)
def test_learned_stops_refills_that_go_unused(policy, read, goes_on):
    engine = Engine(policy)
    for _ in range(10):
        engine.refill()
        engine.ask(read)
    assert engine.may_evict == goes_on


@pytest.mark.parametrize(("read", "goes_on"), [(TOKENS, True), (0, False)])
def test_learned_stops_refilling_conversations_into_free_room(read, goes_on):
    warmer, parts = Warmer(Settings(policy="learned")), [("task", TOKENS)]
    for now in range(12):
        parts.append((now, 10))
        visit = warmer.started(request(*parts, opening=1), now)
        visit.replica = "a"
        warmer.finished(visit, Usage(visit.request.tokens[-1], read_tokens=read), now, ok=True)
        for warm in warmer.hottest(now, 1):
            step = replace(warm, replica="a", evicts=False)
            warmer.warmed(step, Usage(warm.tokens[-1], read_tokens=0), now, now)
    assert bool(warmer.hottest(12, 1)) == goes_on


def test_a_pinned_prompt_earns_nothing_for_other_refills():
    engine, pinned = Engine(), ("pinned", TOKENS)
    while engine.may_evict:
        engine.refill()
    engine.warmer.pin(request(pinned), engine.now)
    engine.refill()
    visit = engine.warmer.started(request(pinned, ("question", 10)), engine.now + 1)
    visit.replica = "a"
    usage = Usage(TOKENS + 10, read_tokens=TOKENS)
    assert engine.warmer.finished(visit, usage, engine.now + 1, ok=True).tokens == TOKENS
    engine.warmer.unpin_all()
    assert not engine.may_evict


@pytest.mark.parametrize("stays_pinned", [True, False])
def test_a_refill_that_was_never_judged_does_not_keep_an_unpinned_prompt(stays_pinned):
    engine, pinned = Engine(), request(("pinned", TOKENS))
    engine.warmer.pin(pinned, engine.now)
    prompt = weakref.ref(pinned.prompt)
    del pinned
    engine.refill()
    if not stays_pinned:
        engine.warmer.unpin_all()
    engine.warmer.refreshes(engine.now + 10, None, None)
    assert (prompt() is not None) == stays_pinned
    assert engine.warmer.wasted_warms(engine.now) == (not stays_pinned)


def test_a_refill_pays_for_what_it_moves_up_as_well_as_for_what_it_prefills():
    engine = Engine()
    for _ in range(10):
        engine.refill([(TOKENS, TOKENS - 2000)])
        engine.ask(0)
    assert not engine.may_evict


def test_real_prefill_buys_another_try():
    engine = Engine()
    while engine.may_evict:
        engine.refill()
    for _ in range(1100):
        engine.ask(0)
    assert engine.may_evict


def test_a_refill_is_credited_only_on_its_own_replica():
    engine = Engine()
    engine.refill(replica="b")
    assert engine.ask(TOKENS, "a").tokens == 0
    assert engine.ask(TOKENS, "b").tokens == TOKENS


def test_a_refill_in_steps_is_one_warm():
    engine = Engine()
    engine.refill([(5000, 0), (10_000, 4992), (TOKENS, 9984)])
    credit = engine.ask(TOKENS)
    assert (credit.tokens, credit.warms, engine.warmer.wasted_warms(engine.now)) == (TOKENS, 1, 0)


def test_what_a_tier_held_anyway_is_not_claimed():
    engine = Engine()
    # The first step ends inside the tier's first chunk, and so finds nothing.
    engine.refill([(128, 0), (TOKENS, TOKENS - 16)])
    assert (engine.ask(TOKENS).tokens, engine.warmer.wasted_warms(engine.now)) == (0, 1)


@pytest.mark.parametrize("first", [[], [(128, 0)], [(2048, 2032)], [(2048, 2032), (8192, 8176)]])
def test_what_a_tier_held_costs_the_same_in_steps(first):
    engine, steps = Engine(), [*first, (TOKENS, TOKENS - 16)]
    for _ in range(5):
        engine.refill(steps)
        engine.ask(0)
    assert engine.may_evict
    engine.refill(steps)
    assert not engine.may_evict


@pytest.mark.parametrize(("read", "credit"), [(5000, TOKENS), (10_400, TOKENS), (15_000, 5000)])
def test_what_a_cancelled_step_left_is_not_taken_for_a_tier(read, credit):
    engine = Engine()
    engine.refill([(5000, 0)])
    step = replace(engine.warmer.hottest(engine.now, 1)[0], replica="a", continues=True)
    engine.warmer.cancelled(replace(step, tokens=[10_000]), engine.now)
    engine.warmer.warmed(step, Usage(TOKENS, read_tokens=read), engine.now, engine.now)
    assert engine.ask(TOKENS).tokens == credit


def test_a_step_that_failed_left_nothing():
    engine = Engine()
    engine.refill([(128, 0)])
    step = replace(engine.warmer.hottest(engine.now, 1)[0], replica="a", continues=True)
    engine.warmer.warmed(step, None, engine.now, engine.now)
    engine.warmer.unsent(step, engine.now)
    engine.warmer.warmed(step, Usage(TOKENS, read_tokens=TOKENS - 16), engine.now, engine.now)
    assert engine.ask(TOKENS).tokens == 0


@pytest.mark.parametrize(("read", "useful"), [(2048, 1), (TOKENS - 16, 0)])
def test_a_refill_whose_first_step_was_cached_is_useful_or_wasted_but_not_both(read, useful):
    engine = Engine()
    engine.refill([(2048, 2032), (TOKENS, read)])
    assert (engine.ask(TOKENS).warms, engine.warmer.wasted_warms(engine.now)) == (useful, 1 - useful)


def test_a_prefix_that_was_cached_all_along_is_not_claimed_after_a_cancelled_step():
    engine = Engine()
    engine.refill([(10_000, 9984)])
    step = replace(engine.warmer.hottest(engine.now, 1)[0], replica="a", continues=True)
    engine.warmer.cancelled(step, engine.now)
    engine.warmer.warmed(step, Usage(TOKENS, read_tokens=TOKENS - 16), engine.now, engine.now)
    assert engine.ask(TOKENS).tokens == 0


def test_a_refill_that_wrote_nothing_leaves_the_next_its_credit():
    engine = Engine()
    engine.refill([(2048, 2032), (TOKENS, TOKENS - 16)])
    engine.refill([(2048, 2032), (TOKENS, 2048)])
    assert (engine.ask(TOKENS).tokens, engine.warmer.wasted_warms(engine.now)) == (TOKENS - 2048, 1)


def test_a_request_that_names_no_replica_judges_one_refill():
    engine = Engine()
    engine.refill(replica="a"), engine.refill(replica="b")
    assert [engine.ask(TOKENS, "").tokens for _ in range(3)] == [TOKENS, TOKENS, 0]


def test_a_refill_that_ends_after_its_prefix_went_cold_is_wasted_once():
    engine = Engine()
    (warm,) = engine.warmer.hottest(engine.now, 1)
    engine.warmer.refreshes(5000, None, None)
    engine.warmer.warmed(warm, Usage(TOKENS, read_tokens=0), 4999, 5001)
    engine.warmer.refreshes(5020, None, None)
    assert engine.warmer.wasted_warms(5020) == 1
    engine.now = 5020
    engine.ask(0), engine.ask(0)
    engine.warmer.refreshes(10_000, None, None)
    assert engine.warmer.wasted_warms(10_000) == 1


def test_refills_on_replicas_that_have_left_are_written_off():
    engine = Engine("fixed")
    for number in range(1003):
        engine.refill(replica=str(number))
    assert engine.warmer.wasted_warms(engine.now) == 3
    assert [engine.ask(TOKENS, replica).tokens for replica in "23"] == [0, TOKENS]
