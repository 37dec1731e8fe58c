import json
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from gateway.errors import BadInput
from loadgen.fleet.curve import hit_rate_curve
from loadgen.fleet.simulate import FleetSetup, simulate_fleet
from loadgen.scenarios.timeline import Shape
from loadgen.scenarios.traffic import rows
from loadgen.traces import read_trace
from tests.loadgen.traces.samples import block_row, jsonl, read

MOONCAKE = Path(__file__).parents[4] / "shared/traces/mooncake-conversation.jsonl.gz"


def generated(folder, scenario, requests, **shape):
    path = folder / "trace.jsonl"
    path.write_bytes(msgspec.json.Encoder().encode_lines(rows(scenario, Shape(**shape), requests=requests)))
    return path


@pytest.mark.skipif(not MOONCAKE.exists(), reason="the Mooncake trace is not beside the checkout")
def test_cache_aware_routing_beats_least_loaded_on_the_mooncake_trace():
    setup = FleetSetup(8, routing="least-loaded,cache-aware")
    plain, aware = simulate_fleet(read_trace(MOONCAKE), [], setup).arms
    assert aware.hit_rate >= 0.24
    assert aware.time_to_first_token.mean <= 0.72 * plain.time_to_first_token.mean


def test_refills_turn_every_hot_request_after_a_burst_into_a_hit(tmp_path):
    trace = read_trace(generated(tmp_path, "churn", 9 + 15 * 4))
    cold, warmed = simulate_fleet(trace, ["learned"], FleetSetup(1, cache_tokens=30_000)).arms
    assert (cold.warms, cold.useful_warm_hits) == (0, 0)
    assert warmed.useful_warm_hits == 3 * 4
    assert warmed.read_tokens - cold.read_tokens == warmed.captured_value == 3 * 4 * 4096


def test_a_refill_in_steps_is_one_warm_whether_used_or_wasted(tmp_path):
    """The prefix takes many steps at this rate. It is lost twice, and asked for only after the first."""
    hot = [block_row(1000 * at, 8192, list(range(16))) for at in (0, 10, 20, 200)]
    trace = read(tmp_path, jsonl(*hot, block_row(400_000, 512, [99])))
    setup = FleetSetup(1, prefill_rate=1000, restarts=(50.0, 250.0))
    _, arm = simulate_fleet(trace, ["fixed"], setup).arms
    assert (arm.warms, arm.useful_warm_hits, arm.wasted_writes) == (2, 1, 1)
    assert arm.warm_tokens > 4 * 8192  # Each step sends the prefix so far.


@pytest.mark.parametrize(("cache_tokens", "waits"), [(3047, True), (3048, False)])
def test_a_request_that_does_not_fit_beside_one_still_decoding_waits_for_it(tmp_path, cache_tokens, waits):
    """Each holds 1,524 tokens and decodes for 50 s. The second comes 10 s after the first."""
    both = [block_row(at, 1024, ids, output_length=500) for at, ids in ((0, [0, 1]), (10_000, [2, 3]))]
    setup = FleetSetup(1, cache_tokens, prefill_rate=1024, decode_rate=10)
    (arm,) = simulate_fleet(read(tmp_path, jsonl(*both)), [], setup).arms
    assert (arm.requests, arm.failures) == (2, 0)
    assert arm.time_to_first_token.mean == pytest.approx((1 + 42) / 2 if waits else 1)


@pytest.mark.parametrize(("tier", "survives"), [("host", False), ("shared", True)])
def test_a_tier_outlasts_churn_and_only_a_shared_one_outlasts_a_restart(tmp_path, tier, survives):
    trace = read_trace(generated(tmp_path, "churn", 9 + 15 * 2))
    setup = FleetSetup(1, cache_tokens=30_000, restarts=(50.0,), **{f"{tier}_tokens": 10**6})
    (arm,) = simulate_fleet(trace, [], setup).arms
    assert arm.failures == 0
    assert arm.hits_by_tier[tier] == 3 * 4096 * (2 if survives else 1)


def test_requests_on_a_restarting_replica_move_to_another(tmp_path):
    trace = read_trace(generated(tmp_path, "churn", 21, gap=0.1))
    (arm,) = simulate_fleet(trace, [], FleetSetup(2, restarts=(1.5,))).arms
    assert (arm.requests, arm.failures) == (21, 0)


@pytest.mark.parametrize(
    "setup", [FleetSetup(0), FleetSetup(2, routing="best"), FleetSetup(2, 10, float("nan"))]
)
def test_a_bad_setup_is_refused(tmp_path, setup):
    with pytest.raises(BadInput, match=r"^--"):
        simulate_fleet(read_trace(generated(tmp_path, "churn", 3)), [], setup)


def test_the_curve_agrees_with_a_simulated_cache_of_each_size(tmp_path):
    trace = read_trace(generated(tmp_path, "chat", 400))
    points = hit_rate_curve(trace, [20_000, 100_000, 10**8]).points
    assert points[0].hit_rate < points[1].hit_rate < points[2].hit_rate
    for point in points:
        (arm,) = simulate_fleet(trace, [], FleetSetup(1, point.cache_tokens)).arms
        assert point.hit_rate == pytest.approx(arm.hit_rate, abs=0.01)


def test_the_curve_command_gives_ratios_and_a_page(tmp_path):
    page, trace = tmp_path / "curve.html", generated(tmp_path, "churn", 24)
    command = [Path(sys.executable).with_name("loadgen"), "curve", trace, "--kv-tokens", "20000", "--json"]
    curve = json.loads(subprocess.check_output([*command, "--html", page]))
    rates = {point["ratio"]: point["hit_rate"] for point in curve["points"]}
    assert rates[2] < rates[4] == curve["best_hit_rate"]
    assert "<svg" in page.read_text()
