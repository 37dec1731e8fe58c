"""The fair queue in front of a token bucket, on a virtual clock."""

import collections

import pytest

from policies.admission import SMALL, FairQueue, Ticket, size_class

TPM = 120_000
HIGH, NORMAL, LOW = range(3)
STEP = 0.05


def run(senders, seconds, weights=None):
    """A sender is (tenant, priority, tokens, first time, interval). Returns each sender's waits."""
    queue, level = FairQueue(10_000, ageing_seconds=20), TPM
    due, origin, waits = [sender[3] for sender in senders], {}, collections.defaultdict(list)
    for step in range(int(seconds / STEP)):
        now, level = step * STEP, min(TPM, level + TPM / 60 * STEP)
        for index, (tenant, priority, tokens, _, interval) in enumerate(senders):
            while due[index] <= now:
                due[index] += interval
                ticket = Ticket(
                    tenant, priority, tokens, size_class(tokens, TPM), now, (weights or {}).get(tenant, 1)
                )
                origin[ticket] = index
                queue.push(ticket)
        while (ticket := queue.next(now)) and ticket.tokens <= level:
            level -= ticket.tokens
            queue.remove(ticket)
            queue.served(ticket, now)
            waits[origin[ticket]].append(now - ticket.arrived)
    return waits


FLOOD = ("flood", NORMAL, 1000, 0, 0.1)


@pytest.mark.parametrize("owner", ["flood", "quiet", "third"])
def test_a_quiet_tenant_passes_a_flood_and_a_large_request_gets_through(owner):
    waits = run([FLOOD, ("quiet", NORMAL, TPM // 120, 20, 3), (owner, NORMAL, TPM // 2, 40, 999)], 150)
    assert len(waits[1]) > 40 and max(waits[1]) < 1
    assert waits[2][0] < 90


@pytest.mark.parametrize("owner", ["flood", "quiet", "third"])
def test_a_huge_request_passes_a_backlog_of_large_ones_and_stalls_no_trickle(owner):
    large_flood = ("flood", NORMAL, TPM // 20, 0, 1)
    trickle, huge = ("quiet", NORMAL, 600, 0, 1), (owner, NORMAL, TPM // 2, 120, 999)
    waits = run([FLOOD, large_flood, trickle, huge], 240)
    assert len(waits[2]) >= 239 and max(waits[2]) < 1
    assert waits[3][0] < 60


def test_a_flood_of_huge_requests_gets_only_its_share():
    waits = run([FLOOD, ("other", NORMAL, TPM // 4, 0, 2)], 900)
    assert TPM // 4 * len(waits[1]) / (1000 * len(waits[0])) == pytest.approx(1, abs=0.35)


def test_tokens_are_shared_by_weight_whatever_the_requests_size():
    waits = run([("a", NORMAL, 3000, 0, 0.1), ("b", NORMAL, 500, 0, 0.02)], 300, weights={"b": 2})
    assert 500 * len(waits[1]) / (3000 * len(waits[0])) == pytest.approx(2, rel=0.15)


@pytest.mark.parametrize("tenant", ["flood", "other"])
def test_a_high_class_goes_first_and_a_low_one_does_not_starve(tenant):
    waits = run([FLOOD, (tenant, HIGH, 1000, 20, 5), (tenant, LOW, 1000, 20, 30)], 120)
    assert max(waits[1]) < 1
    assert len(waits[2]) >= 3 and 20 <= min(waits[2]) <= max(waits[2]) < 25


def test_a_full_queue_turns_away_the_longest_tenants_newest():
    queue = FairQueue(3, 20)
    flood = [Ticket("flood", NORMAL, 1, SMALL, at) for at in range(4)]
    assert [queue.push(ticket) for ticket in flood] == [None, None, None, flood[3]]
    assert queue.push(Ticket("quiet", NORMAL, 1, SMALL, 9)) is flood[2]
    assert queue.waiting == {"flood": 2, "quiet": 1}


def test_tickets_that_are_held_back_share_the_room_and_have_no_turn():
    queue = FairQueue(3, 20)
    flood = [Ticket("flood", NORMAL, 1, SMALL, at) for at in range(4)]
    assert [queue.hold_back(ticket) for ticket in flood] == [None, None, None, flood[3]]
    assert queue.next(9) is None
    quiet = Ticket("quiet", NORMAL, 1, SMALL, 9)
    assert queue.push(quiet) is flood[2]
    assert queue.next(9) is quiet and len(queue) == 3
