"""Several gateways' pools in front of the same replicas."""

import random
from functools import partial

import pytest
from msgspec.structs import replace

from policies.events import Usage
from policies.routing._sharing import Sharing
from policies.routing._steps import cut_at
from policies.routing.pool import ReplicaPool
from policies.routing.settings import PoolSettings
from tests.policies.fleet.traffic import request


def pools(count, **settings):
    made = [ReplicaPool(["r0"], PoolSettings(cache_tokens=10_000, **settings)) for _ in range(count)]

    def tell(own, use):
        for other in made:
            if other is not own:
                other.sharing.hear(str(id(own)), use, 0.0)

    for pool in made:
        pool.sharing = Sharing(pool, partial(tell, pool))
    return made


def turn(chat, links):
    return request(("system", 500), *((f"{chat} {link}", 200) for link in range(links)))


def send(pool, sent, is_answered=True, output=0, streams=False):
    ticket = pool.route(sent, sent.tokens[-1], 0.0)
    if streams:
        pool.first_byte(ticket, 0.0)
    pool.finish(ticket, Usage(sent.tokens[-1], output) if is_answered else None, not is_answered, 0.0)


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
        reply = {"output": draw.choice([0, max(100, sent.tokens[-1] // 4)]), "streams": draw.random() < 0.5}
        if draw.random() < 0.1:
            sent = request((f"secret {draw.random()}", 700), protected=True)
        send(alone, sent, **reply)
        send(draw.choice(several), sent, **reply)


@pytest.mark.parametrize(("is_answered", "left"), [(True, 0), (False, 900)])
def test_only_what_was_prefilled_is_told(is_answered, left):
    first, second = pools(2)
    send(first, turn("a", 2), is_answered)
    assert uncached(second, turn("a", 2)) == left


def test_a_home_does_not_vouch_for_a_conversation_that_a_full_picture_lacks():
    (pool,) = pools(1)
    assert uncached(pool, turn("unheard", 10), home="r0") == 400
    send(pool, turn("known", 3))
    send(pool, request(("large", 12_000)))
    assert uncached(pool, turn("known", 10), home="r0") == 400
    assert uncached(pool, turn("unheard", 10), home="r0") == 2500


def test_another_gateways_lower_estimate_does_not_cut_a_known_prompt_short():
    first, second = pools(2)
    send(second, turn("a", 10))
    earlier = turn("a", 2)
    send(first, replace(earlier, tokens=[size - 1 for size in earlier.tokens]))
    assert uncached(second, turn("a", 10)) == 0


def test_a_step_is_heard_only_as_far_as_it_went():
    first, second = pools(2)
    sent = request(("long", 5000))
    step = first.assign_part(first.replicas[0], sent, cut_at(sent.tokens, 2000), 2000, 0.0)
    first.finish(step, Usage(2000), False, 0.0)
    assert uncached(second, sent) == 3000


def test_a_prompts_real_size_is_heard():
    first, second = pools(2)
    first.finish(first.route(turn("a", 2), 900, 0.0), Usage(1800), False, 0.0)
    assert second.replicas[0].cache.stack.tokens == 1800


@pytest.mark.parametrize(("next_turn_came_first", "tokens"), [(False, 3900), (True, 4500)])
def test_a_reply_counts_once(next_turn_came_first, tokens):
    first, second = pools(2)
    ticket = first.route(turn("a", 2), 900, 0.0)
    first.first_byte(ticket, 0.0)
    if next_turn_came_first:
        send(second, turn("a", 20))
    first.finish(ticket, Usage(900, 3000), False, 0.0)
    assert second.replicas[0].cache.stack.tokens == tokens


def test_a_protected_prompts_reply_takes_room_in_every_picture():
    first, second = pools(2)
    send(first, request(("secret", 700), protected=True), output=3000, streams=True)
    assert second.replicas[0].cache.stack.tokens == 3700


def test_a_steps_real_size_does_not_cut_short_the_prompt_that_another_sent_whole():
    first, second = pools(2)
    sent = request(("long", 5000))
    step = first.assign_part(first.replicas[0], sent, cut_at(sent.tokens, 2000), 2000, 0.0)
    first.first_byte(step, 0.0)
    send(second, sent)
    first.finish(step, Usage(2400), False, 0.0)
    assert uncached(second, sent) == 0


def test_a_late_reply_does_not_replace_that_of_the_same_prompt_sent_again():
    first, second = pools(2)
    ticket = first.route(turn("a", 2), 900, 0.0)
    first.first_byte(ticket, 0.0)
    send(second, turn("a", 2), output=5000)
    first.finish(ticket, Usage(900, 100), False, 0.0)
    assert [pool.replicas[0].cache.stack.tokens for pool in (first, second)] == [5900, 5900]


@pytest.mark.parametrize("seed", range(20))
def test_all_pictures_agree_whichever_reply_to_equal_prompts_ends_first(seed):
    draw, several, running = random.Random(seed), pools(3), []
    prompts = [turn("a", 2), turn("a", 3), request(("secret", 700), protected=True), None]
    for _ in range(6):
        pool, sent = draw.choice(several), draw.choice(prompts)
        ticket = pool.route(sent, sent.tokens[-1] if sent else 700, 0.0)
        pool.first_byte(ticket, 0.0)
        running.append((pool, ticket))
    draw.shuffle(running)
    for pool, ticket in running:
        pool.finish(ticket, Usage(ticket.tokens, draw.choice([0, 100, 1000])), False, 0.0)
    assert len({pool.replicas[0].cache.stack.tokens for pool in several}) == 1


def test_a_request_that_outlives_its_replica_corrects_only_itself():
    first, second = pools(2)
    ticket = first.route(turn("a", 2), 900, 0.0)
    first.first_byte(ticket, 0.0)
    for url in ("r1", "r0"):
        first.configure([url], first.settings)
    send(first, request(("large", 9000)))
    first.finish(ticket, Usage(900, 100), False, 0.0)
    assert second.replicas[0].cache.stack.tokens == 10_000


@pytest.mark.parametrize("seed", range(10))
def test_exactly_the_turns_that_were_heard_are_known_however_the_history_forks(seed):
    draw, (first, second), heard = random.Random(seed), pools(2), set()

    def branch(links):
        return request(
            ("system", 500), ("opening", 200), *((draw.choice("ab"), 200) for _ in range(links - 2))
        )

    for _ in range(6):
        sent = branch(draw.randint(2, 12))
        send(draw.choice([first, second]), sent)
        heard.add(len(sent.chain))
        asked = branch(draw.randint(2, 12))
        assert {links for links in range(14) if second.sharing.knows_turn(asked, "r0", links)} == heard
        assert not second.sharing.knows_turn(asked, "r1", len(sent.chain))
        assert not second.sharing.knows_turn(turn("another", 4), "r0", len(sent.chain))


@pytest.mark.parametrize("protected", [False, True])
def test_a_protected_turn_is_not_remembered(protected):
    sent, both = request(("secret", 700), protected=protected), pools(2)
    send(both[0], sent)
    assert [pool.sharing.knows_turn(sent, "r0", 1) for pool in both] == [not protected] * 2


def test_sessions_that_open_alike_have_turns_of_their_own():
    first, second = pools(2)
    ours, theirs = (replace(turn("a", 4), session=name) for name in ("ours", "theirs"))
    send(first, ours)
    assert [second.sharing.knows_turn(each, "r0", 5) for each in (ours, theirs)] == [True, False]


@pytest.mark.parametrize(("meanwhile", "is_known"), [(["r0", "r1"], True), (["r1"], False)])
def test_turns_are_forgotten_with_their_replica(meanwhile, is_known):
    (pool,) = pools(1)
    send(pool, turn("a", 4))
    for urls in (meanwhile, ["r0"]):
        pool.configure(urls, pool.settings)
    assert pool.sharing.knows_turn(turn("a", 4), "r0", 5) == is_known
