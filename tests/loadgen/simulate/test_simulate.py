import json
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from gateway.errors import BadInput
from gateway.recording import FORMAT, VERSION, Header, Row
from loadgen.scenarios.cli import generate
from loadgen.simulate.arms import Conditions, simulate_arm
from loadgen.simulate.budgets import DayLedger, Limits
from loadgen.simulate.cli import simulate
from loadgen.simulate.workload import Overrides
from loadgen.traces import read_trace
from policies.events import CacheTerms, Ledger

TRACES = Path(__file__).parents[4] / "shared" / "traces"
needs_traces = pytest.mark.skipif(
    not TRACES.exists(), reason="the public traces are not beside this checkout"
)


@pytest.fixture
def run(capsys):
    def run(path, policy="learned", **flags):
        simulate(path, [policy], as_json=True, **flags)
        report = json.loads(capsys.readouterr().out)
        return report | {arm["policy"]: arm for arm in report["arms"]}

    return run


def block_trace(path, *rows):
    """Each row is a time in seconds and block ids."""
    lines = [
        {"timestamp": at * 1000, "input_length": 512 * len(ids), "output_length": 1, "hash_ids": ids}
        for at, ids in rows
    ]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


@pytest.fixture
def one_return(tmp_path):
    return block_trace(tmp_path / "t.jsonl", (0, [1, 2, 3, 4]), (500, [1, 2, 3, 4, 5]), (2000, [9, 8]))


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    path = tmp_path_factory.mktemp("chat") / "chat.jsonl"
    generate(["chat"], path)
    return path


def test_the_ledger_holds_this_hour_and_the_last_23():
    ledger, hour = DayLedger(), 3600
    ledger.add(0.9 * hour, real_spend=100)
    ledger.add(1.1 * hour, real_spend=20, warm_spend=3)
    ledger.add(1.2 * hour, gain=7)
    assert ledger.read(23.9 * hour) == Ledger(120, 3, 7)
    assert ledger.read(24 * hour) == Ledger(20, 3, 7)
    assert ledger.read(25 * hour) == Ledger()
    ledger.add(90 * hour, real_spend=5)
    assert ledger.read(90 * hour) == Ledger(5, 0, 0)


def test_a_small_trace_costs_what_it_does_by_hand(run, one_return):
    report = run(one_return, "fixed,oracle,long-ttl")
    assert [arm["policy"] for arm in report["arms"]] == ["demand-only", "fixed", "oracle", "long-ttl"]
    assert report["demand-only"]["cost"] == 512 * 11 * 1.25
    with_hit = 512 * (7 * 1.25 + 4 * 0.1)
    assert report["oracle"]["cost"] == pytest.approx(with_hit + 512 * 4 * 0.1)
    assert report["long-ttl"]["cost"] == pytest.approx(512 * (7 * 2 + 4 * 0.1))
    expected = {"warms": 4, "warm_tokens": 512 * 19, "useful_warm_hits": 1, "wasted_writes": 3}
    expected |= {"cost": with_hit + 512 * 19 * 0.1, "captured_value": 2048 * 1.15, "write_tokens": 512 * 7}
    assert {key: report["fixed"][key] for key in expected} == pytest.approx(expected)


def test_hints_end_the_refreshes_of_finished_conversations(run, one_return):
    report = run(one_return, "fixed", hints=1)
    assert (report["fixed"]["warms"], report["fixed"]["wasted_writes"]) == (1, 0)


def test_the_command_prints_one_json_object_and_a_page(one_return, tmp_path):
    command = [
        Path(sys.executable).with_name("loadgen"),
        "simulate",
        one_return,
        "--json",
        "--html",
        tmp_path / "r.html",
    ]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert (report["version"], report["evidence"]) == (1, "simulated")
    assert [arm["policy"] for arm in report["arms"]] == ["demand-only", "learned"]
    assert "learned" in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"policy": "lru"}, "unknown policy 'lru'"),
        ({"hints": 2}, "--hints"),
        ({"cache_ttl": float("nan")}, "--cache-ttl"),
        ({"replicas": 2, "tpm": 5}, "an engine has no"),
    ],
)
def test_bad_flags_are_named(run, one_return, flags, cause):
    with pytest.raises(BadInput, match=cause):
        run(one_return, **flags)


def test_a_request_that_cannot_fit_fails_without_reaching_the_provider(run, one_return):
    arm = run(one_return, tpm=2100)["demand-only"]
    assert (arm["requests"], arm["failures"], arm["quota_violations"]) == (3, 1, 0)


@pytest.mark.parametrize("limits", [Limits(rpm=45), Limits(tpm=110_000), Limits(warm_tpm=20_000)])
def test_warms_stay_within_the_limits(chat, limits):
    trace = read_trace(chat)
    free, held = (simulate_arm(trace, "fixed", Conditions(limits=each)) for each in (Limits(), limits))
    assert 0 < held.warms < free.warms
    assert (held.quota_violations, held.failures) == (0, 0)
    assert max(held.series.warm_tokens) <= (limits.warm_tpm or limits.tpm or 1e9)


def test_captured_value_accounts_for_the_whole_difference_in_cost(run, chat):
    report = run(chat, cache_ttl=60)
    base, arm = report["arms"]
    assert arm["cost"] < 0.95 * base["cost"]
    assert base["cost"] - arm["cost"] == pytest.approx(arm["captured_value"] - 0.1 * arm["warm_tokens"])


@pytest.mark.parametrize("scenario", ["agents", "chat", "shared-documents", "bursts", "churn"])
def test_learned_does_not_lose_on_generated_traffic(run, tmp_path, scenario):
    generate([scenario], tmp_path / "t.jsonl")
    base, arm = run(tmp_path / "t.jsonl", one_offs=500)["arms"]
    assert arm["cost"] <= 1.005 * base["cost"]


def recording(path, reads, warm_at=None, terms=None):
    """Two turns of one conversation, 400 s apart, with markers and the counts that the provider reported."""
    terms = terms or CacheTerms(read_price=0.05, write_price=1.5)

    def row(at, links, read, **more):
        chain, tokens = [11, 12, 13, 14][:links], [2000, 3000, 4000, 4100][:links]
        more |= {"read_tokens": read, "markers": [min(links, 3)], "usd_per_million_tokens": 2}
        more["write_tokens"] = None if read is None else min(tokens[-1], 4000) - read
        return Row(
            1.7e9 + at, 1, "anthropic", "messages", "m", "s", terms, chain, tokens, 2, tokens[-1], 1, **more
        )

    rows = [Header(FORMAT, VERSION), row(0, 2, reads[0]), row(400, 4, reads[1])]
    rows += [row(warm_at, 2, 3000, warm="refresh")] if warm_at else []
    path.write_bytes(msgspec.json.Encoder().encode_lines(rows))
    return path


def test_a_recording_is_priced_by_its_own_terms_and_markers(run, tmp_path):
    report = run(recording(tmp_path / "r.jsonl", [0, 0]), "fixed")
    assert report["demand-only"]["cost"] == report["calibration"]["observed_cost"] == 7000 * 1.5 + 100
    assert report["fixed"]["cost"] == 4000 * 1.5 + 6000 * 0.05 + 100
    assert report["fixed"]["cost_usd"] == pytest.approx(0.0128)
    assert "would save" in report["verdict"]


@pytest.mark.parametrize(
    ("reads", "warm_at", "withheld"),
    [([0, 3000], None, True), ([None, None], None, True), ([0, 3000], 280, False)],
)
def test_the_verdict_is_withheld_unless_the_model_explains_the_bill(run, tmp_path, reads, warm_at, withheld):
    report = run(recording(tmp_path / "r.jsonl", reads, warm_at), "fixed")
    assert report["verdict"].startswith("No verdict") == withheld


def test_a_recording_of_an_engine_points_to_replicas(run, tmp_path):
    path = recording(tmp_path / "r.jsonl", [0, 0], terms=CacheTerms(ttl=None))
    with pytest.raises(BadInput, match="--replicas"):
        run(path)
    assert run(path, replicas=1)["arms"][0]["requests"] == 2


@needs_traces
@pytest.mark.parametrize(
    ("name", "ttl", "cost_a_token", "cold_share", "most"),
    [
        ("agent-sessions.tar.xz", 300, 0.1959, 0.0834, -0.088),
        ("mooncake-conversation.jsonl.gz", 60, 1.1288, 0.895, -0.015),
        ("mooncake-conversation.jsonl.gz", 300, 0.9126, 0.707, 0.005),
    ],
)
def test_public_traces_match_an_independent_simulation(name, ttl, cost_a_token, cold_share, most):
    trace, conditions = read_trace(TRACES / name), Conditions(Overrides(ttl))
    base, arm = (simulate_arm(trace, policy, conditions) for policy in ("demand-only", "learned"))
    assert base.cost / base.input_tokens == pytest.approx(cost_a_token, rel=0.01)
    assert base.cold_tokens / base.input_tokens == pytest.approx(cold_share, rel=0.01)
    assert arm.cost / base.cost - 1 <= most
