"""The placer, in virtual time, against a cache that looks back as the provider's does."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loadgen.simulate.caches import ProviderCache
from policies.cache._markers import Placer, Rules, _history
from policies.events import CacheTerms, Lane, Request, Usage

TERMS = CacheTerms(long_ttl=3600.0)
LANE = Lane("team", "team", "m", "", TERMS)
RULES = Rules(TERMS, least_tokens=1024)


class World:
    def __init__(self, can_refresh=False):
        self.placer, self.cache, self.can_refresh = Placer(), ProviderCache(minimums=True), can_refresh
        self.now = self.bill = self.tokens = self.claimed = 0.0
        self.provider_reads = True

    def send(self, parts, after=15.0, markers=(), long_links=0, lane=LANE):
        """Each part is a name and its tokens: the system prompt, then the messages."""
        self.now += after
        chain = [hash((lane.scope, *parts[: end + 1])) for end in range(len(parts))]
        tokens = list(itertools.accumulate(size for _, size in parts))
        request = Request(lane, chain, tokens, min(2, len(chain)), None, markers, long_links=long_links)
        self.last = placed = self.placer.place(request, RULES, self.now, can_refresh=self.can_refresh)
        spans = (placed.markers, placed.long_links) if placed.is_applied else (markers, long_links)
        cache = self.cache if self.provider_reads else ProviderCache(minimums=True)
        usage = cache.use_spans(RULES, chain, tokens, *spans, tokens[-1], self.now)
        self.claimed += self.placer.settled(placed, usage, usage.cost(TERMS), 0.0)
        self.bill, self.tokens = self.bill + usage.cost(TERMS), self.tokens + tokens[-1]
        return usage

    def converse(self, name, turns, pause=15.0, long=False):
        parts = [(f"system {name}", 4000)]
        for turn in range(turns):
            parts.append((f"{name} {turn}", 500))
            own = {"markers": [len(parts)], "long_links": len(parts)} if long else {}
            usage = self.send(parts, pause, **own)
        return usage

    def one_offs(self, count, batch=""):
        return [self.send([(f"document {batch} {n}", 3000), (f"task {n}", 1000)]) for n in range(count)]


def test_a_turn_of_over_twenty_blocks_finds_the_last_one():
    world, histories = World(), [[("system", 4000)] for _ in range(4)]
    for turn, (number, history) in itertools.product(range(15), enumerate(histories)):
        history += [((number, turn, block), 20) for block in range(25)]
        world.send(history)
    assert world.bill / world.tokens < 0.19
    assert world.claimed == pytest.approx(world.tokens - world.bill)


def test_questions_on_one_prompt_are_soon_left_unwritten():
    world = World()
    usages = [world.send([("system", 5000), (number, 1500)]) for number in range(300)]
    assert usages[1] == Usage(6500, 0, 5000, 1500) and usages[-1] == Usage(6500, 0, 5000, 0)
    assert world.bill / world.tokens < 0.32


def test_one_offs_stop_being_written_and_a_conversation_among_them_is_not_missed():
    world = World()
    world.one_offs(400)
    assert 1 < world.bill / world.tokens < 1.03
    assert world.converse("late", 5).read_tokens == 6000


def test_a_rare_kind_of_prompt_follows_the_common_ones_when_the_traffic_changes():
    world = World()
    for name in range(20):
        world.send([(name, 60_000), ("first", 500)])
        world.send([(name, 60_000), ("first", 500), ("second", 500)])
    world.one_offs(600)
    large = [world.send([(("other", n), 60_000), ("task", 500)], after=400) for n in range(20)]
    assert large[0].write_tokens and not large[-1].write_tokens


def test_a_rare_kind_that_is_always_read_again_is_still_written():
    world = World()
    for name in range(8):
        world.one_offs(300, name)
        first = world.send([(name, 60_000), ("first", 500)])
        world.send([(name, 60_000), ("first", 500), ("second", 500)])
    assert first.write_tokens >= 60_000


def test_a_conversation_that_resumes_after_hours_is_not_taken_for_a_one_off():
    world, parts = World(), [("system", 3000), ("first", 500)]
    world.send(parts)
    world.one_offs(500)
    assert not world.last.markers
    world.send([*parts, ("second", 500)])
    assert 3 in world.last.markers


def test_agents_that_start_together_are_all_written():
    world = World()
    usages = [world.send([(number, 8000), ("go", 500)], after=1) for number in range(30)]
    assert [usage.write_tokens for usage in usages] == [8500] * 30


def test_one_tenant_teaches_nothing_about_another():
    world, other = World(), Lane("other", "other", "m", "", TERMS)
    assert world.one_offs(60)[-1].write_tokens == 0
    assert world.send([("document", 3000), ("task", 1000)], lane=other).write_tokens == 4000


@pytest.mark.parametrize(("can_refresh", "is_long"), [(False, True), (True, False)])
def test_short_pauses_buy_the_long_tier_only_where_nothing_refreshes(can_refresh, is_long):
    world = World(can_refresh)
    for name in range(40):
        parts = [(name, 20_000)]
        for turn, pause in enumerate([15, 15, 400, 15]):
            parts.append((turn, 500))
            world.send(parts, pause)
    assert bool(world.last.long_links) == is_long


@pytest.mark.parametrize(("pause", "stays"), [(2000, True), (100, False)])
def test_a_client_leaves_the_long_tier_only_if_its_pauses_do_not_need_it(pause, stays):
    world = World(can_refresh=True)
    world.converse("first", 5, pause, long=True)
    assert world.last.long_links
    for name in range(60):
        world.converse(name, 5, pause, long=True)
    assert bool(world.last.long_links) == stays
    assert (world.claimed == 0) == stays


@pytest.mark.parametrize(("pause", "most"), [(1500, 0.6), (4000, 1.02)])
def test_an_unmarked_client_whose_pauses_all_need_the_hour_is_given_it(pause, most):
    world = World()
    for name in range(60):
        last = world.converse(name, 10, pause)
    assert world.bill / world.tokens < most
    assert bool(last.read_tokens) == (pause < TERMS.long_ttl)


@pytest.mark.parametrize(("tokens", "is_long"), [(500, False), (5000, True)])
def test_slow_turns_count_towards_the_hour_only_if_they_could_be_cached(tokens, is_long):
    world = World()
    for name in range(200):
        for turns in range(1, 9):
            world.send([(name, tokens), *((turn, 10) for turn in range(turns))], 1500)
    assert bool(world.last.long_links) == is_long


def test_markers_that_the_provider_never_reads_are_given_up():
    world = World()
    world.provider_reads = False
    for name in range(40):
        world.converse(name, 10)
    assert list(world.placer.fallen_back()) == [("team", "m")]
    assert world.bill / world.tokens < 1.03
    assert world.claimed == pytest.approx(world.tokens - world.bill)
    world.provider_reads = True
    for name in range(100, 3000):
        if world.converse(name, 10).read_tokens:
            break
    assert not list(world.placer.fallen_back())


def test_a_retry_still_marks_the_last_turn_that_was_stored():
    world, parts = World(), [("system", 4000), ("first", 500)]
    world.send(parts)
    longer = parts + [(block, 20) for block in range(30)]
    cache, world.cache = world.cache, ProviderCache(minimums=True)
    world.send(longer)
    world.placer.failed(world.last)
    world.cache = cache
    assert world.send(longer).read_tokens == 4500


PROMPT = st.lists(st.tuples(st.integers(0, 2), st.sampled_from([10, 2000])), min_size=1, max_size=6)


@settings(max_examples=60)
@given(
    st.lists(st.tuples(PROMPT, st.sampled_from([0, 20, 400, 5000]), st.booleans()), max_size=40),
    st.booleans(),
)
def test_any_traffic_gets_markers_within_the_rules(requests, is_cramped):
    world = World()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_history, "MOST_LINKS", 700 if is_cramped else _history.MOST_LINKS)
        for parts, pause, is_long in requests:
            world.send(parts, pause, [len(parts)], len(parts) * is_long)
            markers = list(world.last.markers)
            assert markers == sorted(set(markers)) and len(markers) <= 4
            assert set(markers) <= set(range(1, len(parts) + 1))
            assert world.last.long_links in (0, *markers)
