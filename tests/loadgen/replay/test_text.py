from itertools import combinations, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loadgen.replay.text import WORDS, Layout
from loadgen.traces import TraceRequest

BLOCK = 40


def request_of(path, tail=0):
    chain = [int(path[: i + 1], 16) for i in range(len(path))]
    tokens = range(BLOCK, BLOCK * len(path) + 1, BLOCK)
    return TraceRequest(0.0, tokens[-1] + tail, 1, chain, tokens, opening=min(2, len(path)))


def tokens_in(messages):
    return sum(len(message["content"].split()) for message in messages)


def common(first, second):
    return next(
        (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b),
        min(len(first), len(second)),
    )


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(st.tuples(st.text("ab", min_size=2, max_size=8), st.sampled_from([0, 30])), max_size=8))
def test_messages_are_shared_exactly_as_blocks_are(rows):
    requests = [request_of(path, tail) for path, tail in rows]
    layout = Layout(requests)
    laid_out = [(request, layout.messages(request, n, "salt")[0]) for n, request in enumerate(requests)]
    for request, messages in laid_out:
        assert tokens_in(messages) == request.input_tokens
        assert [tokens_in([message]) for message in messages[:2]] == [BLOCK, BLOCK]
        roles = [message["role"] for message in messages]
        assert roles == ["system", "user", *["assistant", "user"] * (len(roles) // 2 - 1)]
    for (first, its), (second, others) in combinations(laid_out, 2):
        assert tokens_in(its[: common(its, others)]) == BLOCK * common(first.chain, second.chain)


def test_a_lone_system_block_gets_a_question_and_a_lone_prompt_is_one():
    requests = [request_of("a"), request_of("ab"), request_of("b")]
    layout = Layout(requests)
    lone, longer, unshared = (layout.messages(request, n, "salt")[0] for n, request in enumerate(requests))
    assert lone[0] == longer[0]
    assert [message["role"] for message in lone + unshared] == ["system", "user", "user"]


def test_salts_share_nothing_and_scale_keeps_each_turn_a_prefix():
    turns = [request_of("a" * blocks) for blocks in (2, 5, 9)]
    layout = Layout(turns, scale=0.1)
    laid_out = [layout.messages(turn, n, "one")[0] for n, turn in enumerate(turns)]
    assert [tokens_in(messages) for messages in laid_out] == [8, 20, 36]
    assert all(later[: len(earlier)] == earlier for earlier, later in pairwise(laid_out))
    assert common(laid_out[0], layout.messages(turns[0], 0, "two")[0]) == 0


@pytest.mark.parametrize("tail", [1, 2, 3])
def test_the_smallest_stretches_keep_their_size(tail):
    request = request_of("ab", tail)
    assert tokens_in(Layout([request]).messages(request, 0, "salt")[0]) == request.input_tokens


def test_every_word_is_four_characters_with_its_space():
    assert {len(word) for word in WORDS.split()} == {3}
    assert len(set(WORDS.split())) == 128
