"""Several gateways' pools in front of the same replicas."""

import random

import pytest

from policies.events import Usage
from policies.routing.pool import ReplicaPool
from policies.routing.settings import PoolSettings
from tests.policies.fleet.traffic import request


def pools(count, **settings):
    made = [ReplicaPool(["r0"], PoolSettings(cache_tokens=10_000, **settings)) for _ in range(count)]
    for pool in made:
        pool.on_use = lambda use, own=pool: [other.hear(use, 0.0) for other in made if other is not own]
    return made


def turn(chat, links):
    return request(("system", 500), *((f"{chat} {link}", 200) for link in range(links)))


def send(pool, sent, is_answered=True):
    ticket = pool.route(sent, sent.tokens[-1], 0.0)
    pool.finish(ticket, Usage(sent.tokens[-1]) if is_answered else None, not is_answered, 0.0)


def uncached(pool, sent, home=None):
    return pool.uncached(pool.replicas[0], sent, sent.tokens[-1], home)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("tiers", [{}, {"host_tier_tokens": 15_000}, {"shared_tier_tokens": 15_000}])
def test_each_of_three_gateways_expects_what_one_alone_would(seed, tiers):
    draw, (alone,), several = random.Random(seed), pools(1, **tiers), pools(3, **tiers)
    links = dict.fromkeys(range(12), 0)
    for _ in range(80):
        chat = draw.choice(list(links))
        links[chat] += draw.randint(1, 5)
        sent = turn(chat, links[chat])
        assert {uncached(pool, sent) for pool in several} == {uncached(alone, sent)}
        send(alone, sent)
        send(draw.choice(several), sent)


@pytest.mark.parametrize(("is_answered", "left"), [(True, 0), (False, 900)])
def test_only_what_was_prefilled_is_told(is_answered, left):
    first, second = pools(2)
    send(first, turn("a", 2), is_answered)
    assert uncached(second, turn("a", 2)) == left


def test_a_conversations_home_counts_only_while_the_picture_may_lack_it():
    (pool,) = pools(1)
    assert uncached(pool, turn("unheard", 10), home="r0") == 400
    send(pool, turn("known", 3))
    assert uncached(pool, turn("known", 10), home="r0") == 1400
    send(pool, request(("large", 12_000)))
    assert uncached(pool, turn("known", 10), home="r0") == 2500
    assert uncached(pool, turn("unheard", 10), home="r0") == 2500
