import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from policies.events import Usage
from policies.fleet.replica import Telemetry
from tests.policies.fleet.traffic import World, hot, request

PARTS = [(f"hot {number}", 1000) for number in range(3)]
HOTTEST = [hot(part) for part in PARTS]


def ask(world, part):
    world.send(request(part, (f"question {world.now}", 20)))
    return world.read


def popular(**options):
    world = World(**options)
    for part in PARTS * 2:
        ask(world, part)
    return world


def test_prefixes_that_are_still_cached_get_no_refill():
    world = popular(real_tokens=10_000, cache_tokens=10_000)
    world.churn(5)
    assert world.rest(HOTTEST) == []


def test_evicted_prefixes_are_refilled_hottest_first_within_the_share():
    world = popular(real_tokens=10_000, cache_tokens=10_000, refill_share=0.25)
    world.churn(10)
    assert [warm.key for _, warm in world.rest(HOTTEST)] == [warm.key for warm in HOTTEST[:2]]
    assert [ask(world, part) for part in PARTS] == [1000, 1000, 0]


@pytest.mark.parametrize("real_tokens", [7_000, 12_000, 32_768])
def test_a_cache_smaller_than_assumed_is_refilled_after_its_first_churn(real_tokens):
    world = popular(real_tokens=real_tokens)
    for _ in range(4):
        world.churn(real_tokens // 1000 + 1)
        world.rest(HOTTEST)
        assert [ask(world, part) for part in PARTS] == [1000] * 3


def test_a_cache_larger_than_assumed_soon_stops_drawing_refills():
    world = popular(real_tokens=10**6)
    counts = []
    for _ in range(4):
        world.churn(60)
        counts.append(len(world.rest(HOTTEST)))
        assert [ask(world, part) for part in PARTS] == [1000] * 3
    assert counts[0] and counts[-1] == 0


def test_a_cache_with_room_for_one_ends_up_with_the_hottest():
    world = popular(real_tokens=1_500)
    for _ in range(3):
        world.churn(3)
        steps = world.rest(HOTTEST)
    assert {warm.key for _, warm in steps} == {HOTTEST[0].key}
    assert ask(world, PARTS[0]) > 0


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.integers(0, 40_000),
    st.none() | st.integers(500, 80_000),
    st.lists(st.integers(50, 9_000), min_size=1, max_size=8),
    st.booleans(),
)
def test_refills_come_to_an_end_whatever_the_real_cache(real_tokens, told, sizes, counts):
    world = World(real_tokens=real_tokens, counts=counts, cache_tokens=told, refill_share=1.0)
    parts = list(enumerate(sizes))
    for part in parts * 2:
        ask(world, part)
    world.churn(45)
    hottest = [hot(part) for part in parts]
    world.rest(hottest, seconds=30)
    assert world.rest(hottest) == []


def test_an_engine_that_caches_nothing_stops_getting_refills():
    world = popular(real_tokens=0)
    for part in PARTS * 10:
        ask(world, part)
        steps = world.rest(HOTTEST, seconds=5)
    assert steps == []


def test_slots_are_counted_as_prompts_however_short():
    world = World()
    world.pool.replicas[0].observe(Telemetry(cache_tokens=4 * 4096, slot_tokens=4096))
    for part in PARTS * 2:
        ask(world, part)
    assert world.rest(HOTTEST) == []
    world.churn(4, tokens=30)
    world.caches[world.pool.replicas[0]].links.clear()
    assert [warm.key for _, warm in world.rest(HOTTEST)] == [warm.key for warm in HOTTEST[:2]]


def test_a_restart_is_refilled_in_steps_that_fit_the_measured_rate():
    world = World(cache_tokens=10_000)
    (replica,) = world.pool.replicas
    replica.timed_prefill(400, 1.0)
    replica.restarted()
    steps = [warm for _, warm in world.rest([hot(("tools", 600), ("system", 1000))])]
    assert [(warm.tokens[-1], len(warm.chain), warm.part, warm.continues) for warm in steps] == [
        (400, 1, 400 / 600, False),
        (800, 2, 0.2, True),
        (1200, 2, 0.6, True),
        (1600, 2, 1.0, True),
    ]


@pytest.mark.parametrize(("between", "continues"), [(20, True), (10_000, False)])
def test_a_refill_goes_on_after_a_request_unless_that_evicted_it(between, continues):
    world = World(cache_tokens=10_000)
    (replica,) = world.pool.replicas
    hottest = [hot(("tools", 600), ("system", 1000))]
    first = world.refiller.start(replica, hottest, world.now)
    world.refiller.finish(first, Usage(first.warm.tokens[-1], read_tokens=0), world.now + 1)
    world.send(request(("question", between)))
    assert world.rest(hottest)[0][1].continues == continues


def test_a_request_for_its_prefix_ends_a_refill():
    world, parts = World(cache_tokens=10_000), [("tools", 600), ("system", 1000)]
    (replica,) = world.pool.replicas
    first = world.refiller.start(replica, [hot(*parts)], world.now)
    world.refiller.finish(first, Usage(first.warm.tokens[-1], read_tokens=0), world.now + 1)
    world.send(request(*parts, ("question", 10)))
    world.churn(9)
    assert replica.cache.stack.match(first.warm.chain, first.warm.tokens)
    assert not world.rest([hot(*parts)])[0][1].continues


def test_only_an_idle_replica_is_refilled_and_one_warm_at_a_time():
    world = World(cache_tokens=10_000)
    (replica,) = world.pool.replicas
    sent = request(("question", 20))
    ticket = world.start(sent)
    assert world.rest(HOTTEST) == []
    world.end(ticket, sent)
    assert world.refiller.start(replica, HOTTEST, world.now) is None
    replica.observe(Telemetry(requests=5))
    assert world.rest(HOTTEST) == []
    replica.observe(Telemetry())
    step = world.refiller.start(replica, HOTTEST, world.now)
    assert world.refiller.start(replica, HOTTEST, world.now) is None
    world.refiller.cancel(step)
    assert world.refiller.start(replica, HOTTEST, world.now).warm.tokens == step.warm.tokens


def test_a_failing_refill_backs_off_and_lets_the_others_through():
    world = World(cache_tokens=10_000)
    (replica,) = world.pool.replicas
    failures = 0
    for second in range(600):
        if step := world.refiller.start(replica, HOTTEST[:1], second):
            world.refiller.finish(step, None, second)
            failures += 1
    assert 5 <= failures <= 11
    world.now = 600
    assert HOTTEST[1].key in {warm.key for _, warm in world.rest(HOTTEST, seconds=5)}


def test_a_shared_prefix_goes_to_every_replica_and_a_conversation_to_one():
    world = World(3, cache_tokens=10_000)
    conversation = hot(("other system", 100), ("chat", 100), session="")
    steps = world.rest([hot(("system", 200)), conversation])
    assert sorted(url for url, warm in steps if warm.key != conversation.key) == ["r0", "r1", "r2"]
    (home,) = [url for url, warm in steps if warm.key == conversation.key]
    assert world.send(request(("other system", 100), ("chat", 100), ("more", 20))) == home
