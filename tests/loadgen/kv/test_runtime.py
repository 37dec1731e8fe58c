import dataclasses
import os
import time
from collections import deque

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.loadgen.kv.tiny import MODEL, arm, engine, store, text, torch

# isort: split
import transformers

from loadgen.kv import quality, step
from loadgen.kv.arms import ARMS, STRESSED_ARMS, inertia
from loadgen.kv.cache import EMPTY, Cache, Store
from loadgen.kv.corpus import Corpus
from loadgen.kv.engine import Engine, Request
from loadgen.kv.manifest import DEFAULT_MODEL, Setup
from loadgen.kv.model import Model, _from_half_weights, load_model, tiny_llama
from loadgen.kv.pages import PoolFull
from loadgen.kv.quality import score_case, score_cases
from loadgen.kv.serving import measure
from loadgen.kv.stress import scenarios


def generated(source, prompt, count):
    source.generation_config.eos_token_id = None
    tokens = torch.tensor([prompt])
    output = source.generate(
        tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count, do_sample=False
    )
    return output[0, len(prompt) :].tolist()


def assert_matches_transformers(source, model, prompts):
    """Batched, chunked, with a reused prefix, in a pool so small that a request is recomputed."""
    served = engine(arm("on-demand"), store(160, model=model), prefill_chunk=32)
    jobs = served.serve([Request(prompt, 40, 40) for prompt in prompts])
    assert served.counts["reused_tokens"] and served.counts["recomputed_tokens"]
    assert [job.output for job in jobs] == [generated(source, prompt, 40) for prompt in prompts]


@pytest.mark.parametrize("family", ["Llama", "Mistral", "Qwen2", "Qwen3"])
def test_greedy_tokens_equal_those_of_transformers(family):
    shape = tiny_llama().config.to_dict()
    keys = ("vocab_size", "hidden_size", "intermediate_size", "head_dim", "initializer_range")
    shape = {key: value for key, value in shape.items() if key in keys or key.startswith("num_")}
    source = transformers.AutoModelForCausalLM.from_config(getattr(transformers, f"{family}Config")(**shape))
    for name, parameter in source.requires_grad_(False).named_parameters():
        if "bias" in name or "norm" in name:
            parameter.add_(torch.randn_like(parameter) / 4)
    prompts = [text(40) + text(37, 1), text(40) + text(30, 2), text(1, 3)]
    assert_matches_transformers(source.eval(), Model(source, list), prompts)


@pytest.mark.skipif(not os.environ.get("KV_REAL_MODEL"), reason="set KV_REAL_MODEL=1 to download the model")
def test_greedy_tokens_equal_those_of_transformers_on_the_real_model():
    model = load_model(DEFAULT_MODEL)
    source = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype="float32")
    story = model.encode(" ".join(f"On day {day} the ship sailed further north." for day in range(12)))
    assert_matches_transformers(source, model, [story[:77], story[:70], model.encode("The")])


@pytest.mark.skipif(torch.backends.quantized.engine not in ("x86", "fbgemm"), reason="needs FBGEMM")
def test_weights_are_held_in_16_bits_only_where_that_changes_no_product():
    torch.manual_seed(0)
    # Most are too small for float16 as they are.
    weight, bias, rows = torch.randn(40, 64) * 1e-6, torch.randn(40) * 1e-6, torch.randn(3, 64)
    assert _from_half_weights(weight, bias) is None
    weight = weight.bfloat16().float()
    product = _from_half_weights(weight, bias)(rows)
    torch.testing.assert_close(product, rows @ weight.T + bias, atol=1e-11, rtol=1e-5)


def test_a_token_attends_to_the_pages_that_its_lanes_hold_and_no_others():
    pool, spans = store(), []
    for length in (200, 15, 32):
        cache = Cache(pool)
        step.run_step([step.Span(cache, text(length))])
        # Each lane keeps another share.
        shares = np.linspace(0.1, 1, cache.lengths.size).reshape(*cache.lengths.shape, 1)
        cache.keep(np.random.default_rng(0).random(cache.held_positions.shape) < shares)
        cache.append(1)
        spans.append(step.Span(cache, [0]))
    queries = torch.randn(len(spans), MODEL.query_heads, MODEL.width)
    expected = [step._Reader(spans).attend(layer, queries) for layer in range(MODEL.layers)]
    unheld = torch.from_numpy(pool.pool.holders == 0)
    pool.keys[unheld] = pool.values[unheld] = torch.nan
    for layer, output in enumerate(expected):
        torch.testing.assert_close(step._reader(spans).attend(layer, queries), output, atol=1e-5, rtol=1e-4)


def assert_pages_are_accounted_for(pool, caches):
    held = np.concatenate([np.zeros(0, dtype=int), *(cache.pages() for cache in caches)])
    assert all(len(set(cache.pages())) == len(cache.pages()) for cache in caches)
    assert np.array_equal(np.bincount(held, minlength=pool.size), pool.holders)
    assert pool.in_use == len(set(held)) <= pool.peak <= pool.size
    assert sorted(pool._free) == np.flatnonzero((pool.holders == 0) & ~pool.cached).tolist()


operations = st.tuples(
    st.sampled_from(["append", "append", "keep", "fork", "write", "release", "publish"]),
    st.integers(0, 2),
    st.integers(1, 9),
)


@settings(derandomize=True, deadline=None, max_examples=120)
@given(st.lists(operations, min_size=10, max_size=30))
def test_no_page_is_leaked_shared_by_mistake_or_taken_beyond_the_cap(steps):
    """Every token written carries a stamp, and every cache must go on reading its own."""
    pool = store(32, block_size=4)
    caches, stamps = [Cache(pool) for _ in range(3)], [{}, {}, {}]
    for stamp, (operation, index, size) in enumerate(steps, 1):
        cache, other = caches[index], (index + 1) % 3
        try:
            if operation == "append":
                pool.key_slots[pool.index(cache.append(size))] = stamp
                stamps[index] |= dict.fromkeys(range(cache.seen - size, cache.seen), stamp)
            elif operation == "keep":
                kept = np.random.default_rng(size).random(cache.held_positions.shape) < 0.6
                expected = np.where(kept, cache.held_positions, EMPTY)
                cache.keep(kept)
                assert np.array_equal(np.sort(expected)[..., : cache.length], np.sort(cache.held_positions))
            elif operation == "release":
                cache.release()
                caches[index], stamps[index] = Cache(pool), {}
            elif cache.evicted or not cache.seen:
                continue
            elif operation == "write":
                ones = torch.ones(MODEL.layers, MODEL.kv_heads, 1, MODEL.width)
                cache.write(np.array([size % cache.seen]), stamp * ones, ones)
                stamps[index][size % cache.seen] = stamp
            elif operation == "fork":
                caches[other].release()
                caches[other], stamps[other] = cache.fork(), dict(stamps[index])
            elif cache.seen >= 4 and not pool.pool.cached[cache.blocks(1)[0]].any():
                pool.pool.cache_prefix([bytes([stamp])], cache.blocks(1))
        except PoolFull:
            pass
        assert_pages_are_accounted_for(pool.pool, caches)
        for cache, written in zip(caches, stamps, strict=True):
            held = cache.held_positions != EMPTY
            found = cache.read(np.arange(cache.length))[0][..., 0].numpy()[held]
            assert found.tolist() == [written[position] for position in cache.held_positions[held]]


requests = st.builds(
    lambda prefix, length, output, spare: Request(text(length, prefix), output, output + spare),
    st.integers(0, 1),
    st.integers(1, 130),
    st.integers(1, 70),
    st.integers(0, 20),
)


@pytest.mark.parametrize("name", ARMS)
@settings(derandomize=True, deadline=None, max_examples=4)
@given(st.lists(requests, min_size=3, max_size=5), st.sampled_from([160, 96, 256]))
def test_every_request_ends_and_gives_its_pages_back(name, arrivals, pool_tokens):
    served = engine(arm(name), store(pool_tokens), prefill_chunk=48)
    for request in arrivals:
        served.submit(request)
    while served.busy:
        served.step()
        assert_pages_are_accounted_for(served.store.pool, [running.cache for running in served.running])
    assert served.store.pool.in_use == 0
    for job in served.jobs:
        if len(job.request.prompt) + job.request.max_tokens + 64 <= pool_tokens:
            assert job.outcome == "completed"
        assert job.outcome in ("completed", "out of memory", "refused: larger than the pool")


@pytest.mark.parametrize("name", ["inertia-lazy", "growpage", "snapkv"])
def test_evicting_from_a_shared_prefix_harms_no_other_request(name):
    arrivals = [Request(text(96) + text(20, seed), 90, 90) for seed in (1, 2, 3)]
    sharing, apart = (engine(arm(name), prefix_reuse=reuse) for reuse in (True, False))
    assert [job.output for job in sharing.serve(arrivals)] == [job.output for job in apart.serve(arrivals)]
    assert sharing.counts["reused_tokens"] and sharing.evicted and not apart.counts["reused_tokens"]


SHORT = Setup(prompt_tokens=128, output_tokens=16)
CORPUS = Corpus(SHORT, MODEL.encode)


def under_bad_telemetry(name):
    scenario = scenarios(SHORT, CORPUS)["malformed-telemetry"]
    served = Engine(store(), SHORT, arm(name), time.perf_counter, scenario.telemetry)
    return measure(served, scenario.requests)


@pytest.mark.parametrize("name", ARMS)
def test_every_arm_goes_on_through_malformed_telemetry(name):
    figures = under_bad_telemetry(name)
    assert name in STRESSED_ARMS
    assert figures["malformed_telemetry"] > 100 and figures["outcomes"]["completed"] == 3


def test_an_arm_that_trusts_its_telemetry_fails_the_scenario(monkeypatch):
    monkeypatch.setattr(inertia, "well_formed", lambda *_: True)
    figures = under_bad_telemetry("inertia-full")
    assert (figures["policy_errors"], figures["leaked_pages"]) == (3, 0)


def stressed(title, name, setup=SHORT, kind=Engine):
    scenario = scenarios(setup, CORPUS)[title]
    pool = Store(MODEL, scenario.pool_tokens * MODEL.token_bytes, setup.block_size)
    # With a clock that stands still, no wait is long in seconds.
    served = kind(pool, setup, arm(name), iter([0, *[1] * 10**5]).__next__)
    return measure(served, scenario.requests, scenario.patience_steps)


class ShortestFirst(Engine):
    def _admit(self):
        self._queue = deque(sorted(self._queue, key=lambda job: len(job.request.prompt)))
        super()._admit()


@pytest.mark.parametrize(("kind", "starved"), [(Engine, 0), (ShortestFirst, 1)])
def test_waiting_in_turn_is_not_starving_but_being_passed_over_is(kind, starved):
    # One request at a time, and a second a step.
    served = kind(store(), Setup(concurrency=1, starvation_seconds=15), arm("full"), lambda: served.steps)
    figures = measure(served, [Request(text(length), 10, 10) for length in (30, 8, 8, 8)])
    assert figures["longest_wait_seconds"] > 30 and figures["starved"] == starved


def test_the_starvation_scenario_catches_a_scheduler_that_lets_small_requests_overtake():
    assert stressed("starvation", "ruvllm", kind=ShortestFirst)["starved"] == 1
    assert stressed("starvation", "ruvllm")["starved"] == 0


@pytest.mark.parametrize(
    ("title", "name", "setup"),
    [
        ("memory-pressure", "on-demand", Setup(output_tokens=640)),
        ("starvation", "growpage", Setup(prompt_tokens=600)),
        ("starvation", "ruvllm", Setup(block_size=64)),
    ],
)
def test_stress_asks_for_nothing_impossible_at_other_lengths(title, name, setup):
    figures = stressed(title, name, setup)
    assert (figures["failures"], figures["starved"]) == (0, 0)


def test_the_arm_that_does_nothing_scores_as_a_full_cache_that_is_computed_again():
    [[reused, computed]] = score_cases(MODEL, SHORT, [CORPUS.case(0)], [arm("on-demand"), arm("full")])
    assert reused == pytest.approx(computed, abs=1e-6)


def test_cases_score_together_as_they_do_alone():
    cases = [CORPUS.case(0), Corpus(Setup(prompt_tokens=300, output_tokens=24), MODEL.encode).case(1)]
    arms = [arm(name) for name in ("inertia-lazy", "snapkv", "headwise-sinks")]
    for case, together in zip(cases, score_cases(MODEL, SHORT, cases, arms), strict=True):
        for chosen, figures in zip(arms, together, strict=True):
            [alone] = score_case(MODEL, SHORT, case, [chosen])
            assert alone["kl"] > 0.001
            assert {key: figures[key] for key in alone} == pytest.approx(alone, abs=1e-4)


@pytest.mark.parametrize("name", ["snapkv", "headwise-sinks"])
def test_a_shared_prefill_scores_a_protocol_as_its_own_prefill_does(name):
    case, chosen = CORPUS.case(0), arm(name)
    stems = quality._Stems(MODEL, SHORT, [case], [chosen])
    for asked in (case, case.asked_in_prompt()):
        # Score the whole continuation, since a random model finds no key either way.
        asked = dataclasses.replace(asked, text=slice(0, len(asked.continuation)))  # noqa: PLW2901
        [[shared]] = quality._score_together(MODEL, SHORT, [asked], [chosen], stems)
        [alone] = score_case(MODEL, SHORT, asked, [chosen])
        assert shared["kl"] == pytest.approx(alone["kl"], abs=1e-4) and alone["kl"] > 0.001


def test_the_two_protocols_differ_only_in_where_the_question_stands():
    after = CORPUS.case(0)
    asked = after.asked_in_prompt()
    assert bytes(asked.prompt) == bytes(after.prompt) + b"\nWhat is the pass key? The pass key is"
    assert asked.continuation[asked.key] == after.continuation[after.key] == asked.continuation
    assert bytes(asked.continuation) in bytes(after.prompt)


def test_a_request_that_outgrows_the_pool_is_counted_and_the_next_is_served():
    jobs = engine(arm("on-demand"), store(32)).serve([Request(text(20), 30, 30), Request(text(5), 4, 4)])
    assert [job.outcome for job in jobs] == ["out of memory", "completed"]
