"""Only markers change, and they land where the chain says."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.apis import CHAT, MESSAGES, RESPONSES
from gateway.apis._marks import Marking, with_markers
from gateway.apis._translate import Target, to_messages

OURS = {"type": "ephemeral"}
WORDS = st.sampled_from(["a", "same", 'say "cache_control": {}', "é\n", "\ud83d", "]}"])
OWN = st.sampled_from([{}, {}, {"cache_control": {"type": "ephemeral", "ttl": "1h"}}])
TEXT = st.builds(lambda words, own: {"type": "text", **own, "text": words}, WORDS, OWN)
CALL = st.just({"type": "tool_use", "id": "t", "name": "n", "input": {"cache_control": {"type": "mine"}}})
RESULT = st.builds(lambda inner: {"type": "tool_result", "tool_use_id": "t", "content": [inner]}, TEXT)
CONTENT = WORDS | st.lists(TEXT | CALL | RESULT, min_size=1, max_size=3)
MESSAGE = st.fixed_dictionaries({"role": st.sampled_from(["user", "assistant"]), "content": CONTENT})
ATTRIBUTION = {"type": "text", "text": "x-anthropic-billing-header: 1"}
BODY = st.fixed_dictionaries(
    {"model": st.just("m"), "messages": st.lists(MESSAGE, min_size=1, max_size=5)},
    optional={
        "system": WORDS
        | st.lists(TEXT, max_size=2)
        | st.lists(TEXT, max_size=2).map(lambda s: [ATTRIBUTION, *s]),
        "tools": st.lists(OWN.map(lambda own: {"name": "n", **own}), max_size=2),
        "cache_control": st.just(OURS),
    },
)


def mark(api, body, markers, long_links=0, reading=None, **more):
    reading = reading or api.read(body)
    field = "cache_control" if api is MESSAGES else "prompt_cache_breakpoint"
    shape = len(reading.chain), reading.opening, reading.attribution is not None, reading.markers
    marking = Marking(
        api.name, field, *shape, markers, long_links, message_sizes=reading.message_sizes, **more
    )
    return with_markers(body, marking)


def plain(value, name=""):
    if name in ("content", "system") and isinstance(value, str):
        return [{"type": "text", "text": value}]
    if isinstance(value, list):
        return [plain(each) for each in value]
    if isinstance(value, dict) and name != "input":
        return {key: plain(each, key) for key, each in value.items() if key != "cache_control"}
    return value


@settings(max_examples=150)
@given(BODY, st.sampled_from([None, 1]), st.data())
def test_any_body_gets_just_the_markers_asked_for(document, indent, data):
    body = json.dumps(document, indent=indent).encode()
    before = MESSAGES.read(body)
    markers = sorted(data.draw(st.sets(st.integers(1, len(before.chain)), max_size=4)))
    long_links = data.draw(st.sampled_from([0, *markers]))
    after, made = mark(MESSAGES, body, markers, long_links)
    reading = MESSAGES.read(after)
    assert reading.chain == before.chain
    assert made == reading.markers == markers
    assert reading.marker_tiers == ["1h" if links <= long_links else "" for links in markers]
    assert after.count(b"ephemeral") == len(markers)
    assert json.dumps(plain(json.loads(after))) == json.dumps(plain(json.loads(body)))


def test_every_other_byte_stays():
    body = b'{ "messages" : [ {"content":"\\u0061" , "role":"user"},\n{"content":"b"} ], "n":1.0 }'
    block = b'[{"type":"text","text":"b","cache_control":{"type":"ephemeral"}}]'
    assert mark(MESSAGES, body, [2]) == (body.replace(b'"b"', block), [2])


def test_blocks_that_take_no_marker_get_none():
    thinking = {"type": "thinking", "thinking": "hm", "signature": "s"}
    messages = [{"role": "user", "content": ""}, {"role": "assistant", "content": [thinking]}]
    body = json.dumps({"tools": [{"name": "n", "defer_loading": True}], "messages": messages}).encode()
    assert mark(MESSAGES, body, [1, 2, 3]) == (body, [])


def test_a_marker_that_says_more_than_its_lifetime_is_left_alone():
    system = [{"type": "text", "text": "s", "cache_control": OURS | {"scope": "global"}}]
    body = json.dumps({"system": system, "messages": [{"role": "user", "content": "q"}]}).encode()
    assert mark(MESSAGES, body, [2]) is None


def test_a_translated_body_is_marked_as_if_it_had_been_parsed():
    said = [("system", "s"), ("user", "a"), ("assistant", "b"), ("user", [{"type": "text", "text": "c"}])]
    chat = json.dumps({"model": "m", "messages": [{"role": r, "content": c} for r, c in said]}).encode()
    body, reading = to_messages(chat, Target("m", None, None), b"")
    assert reading.message_sizes
    after, made = mark(MESSAGES, body, [1, 2, 3, 4], reading=reading)
    assert (after, made) == mark(MESSAGES, body, [1, 2, 3, 4]) and made == [1, 2, 3, 4]


@pytest.mark.parametrize("options", [None, {}, {"ttl": "30m", "mode": "implicit"}])
def test_turning_implicit_caching_off_keeps_the_other_options(options):
    said = [{"role": "user", "content": "Hello"}]
    for api, name in ((CHAT, "messages"), (RESPONSES, "input")):
        body = json.dumps({"prompt_cache_options": options, name: said}).encode()
        after, _ = mark(api, body, [], turns_implicit_off=True)
        assert after.count(b"prompt_cache_options") == 1
        assert json.loads(after)["prompt_cache_options"] == (options or {}) | {"mode": "explicit"}


def test_openai_takes_breakpoints_on_input_alone():
    said = [{"role": role, "content": role} for role in ("developer", "user", "assistant")]
    output = {"type": "function_call_output", "call_id": "c", "output": "o"}
    for api, document, possible in (
        (CHAT, {"tools": [{"type": "function"}], "messages": [*said, said[1]]}, [2, 3, 4, 5]),
        (RESPONSES, {"instructions": "i", "input": [*said, output]}, [2, 3, 5]),
    ):
        body = json.dumps(document).encode()
        after, made = mark(api, body, [1, 2, 3, 4, 5], turns_implicit_off=True)
        reading = api.read(after)
        assert made == reading.markers == possible
        assert reading.explicit_caching and reading.chain == api.read(body).chain
