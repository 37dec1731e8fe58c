"""The engine contract's traffic, limiter, checks and table, against the simulated engine."""

import asyncio
import json
import subprocess
import sys
from collections import Counter
from xml.etree import ElementTree

import aiohttp
import msgspec
import pytest
from msgspec.structs import replace

from bench.engines import arms, table
from bench.engines.chart import chart
from bench.engines.checks import faults
from bench.engines.contract import BASELINE, CONTROL, LEARNED, PLAN, PLANNED, POLICIES, Contract, schedule
from bench.engines.figures import figures_of
from bench.engines.handover import Handover
from bench.engines.launch import MODEL, ROOT, Recipe
from bench.engines.limiter import Limiter, Passage, use_of
from bench.engines.run import Machine, Run, Target, measure
from bench.engines.saved import SavedRuns
from bench.engines.traffic import OUTPUT_TOKENS, QUESTION_TOKENS, TEMPLATE_TOKENS, UNKNOWN, Traffic, timetable
from gateway.errors import BadInput
from loadgen.provider.server import Provider
from loadgen.provider.settings import Settings
from loadgen.reports import Arm, Latency

BESIDE = QUESTION_TOKENS + OUTPUT_TOKENS + TEMPLATE_TOKENS


@pytest.fixture(scope="module")
def contract():
    return Contract.read(PLAN, scale=0.25, speed=10, minutes=10)


@pytest.fixture
async def engine(contract):
    size = contract.build.cache_tokens
    async with Provider(
        Settings(dialect="engine", models=(MODEL,), block_tokens=32, cache_tokens=size)
    ) as up:
        yield Target(Recipe("Simulated", "vllm", "", []), up.url, [], {}, "simulated")


def real(at, subject="dense", tokens=250, read=0):
    return Passage(at, subject, False, tokens, 0, read, answered=True)


def warm(at, subject="dense", tokens=250, read=0):
    return Passage(at, subject, True, tokens, 0, read, answered=read is not None)


def run_of(contract, policy, passages, repeat=0, first_token=0.1):
    figures = figures_of(passages, contract)
    arm = Arm(policy, "Made up", requests=figures.requests, failures=0)
    arm.time_to_first_token = Latency(first_token, first_token, first_token)
    return Run(contract, "simulated", repeat, {}, arm, figures, {}, None, Machine(2, 0, 0, None), passages)


@pytest.mark.parametrize("seed", range(3))
def test_the_traffic_has_the_plans_rates_and_order_and_alone_breaks_no_limit(contract, seed):
    asks = timetable(contract, seed)
    assert len(asks) == 80
    assert 0 < asks[-1].at - 590 < 20
    assert sum(ask.tokens + BESIDE for ask in asks) == pytest.approx(25_000, rel=0.005)
    assert [each for each in Counter(ask.subject for ask in asks).most_common() if each[1] > 1] == [
        ("regulated-hot", 10),
        ("frequent-small", 8),
        ("hot-large", 6),
        ("dense", 4),
        ("cold-large", 2),
    ]
    assert {ask.subject for ask in asks if ask.label == "regulated"} == {"regulated-hot"}
    passages = [real(ask.at, tokens=ask.tokens + BESIDE) for ask in asks]
    assert use_of(passages, contract.rpm, contract.tpm).violations == 0


def test_a_repeat_has_one_timetable_and_each_run_its_own_words(contract):
    assert timetable(contract, 0) == timetable(contract, 0) != timetable(contract, 1)
    one, other = (Traffic(timetable(contract, 0), salt) for salt in "ab")
    text = one.prefix("dense")["messages"][0]["content"]
    assert one.subject_of(text) == one.subject_of(text[:200]) == "dense"
    assert other.subject_of(text) == UNKNOWN


def test_a_run_too_short_for_every_prefix_is_refused(contract):
    with pytest.raises(BadInput, match="--minutes"):
        timetable(replace(contract, minutes=4), 0)


def test_each_policy_goes_first_once():
    runs = [run for run in schedule(3) if run[1] != CONTROL]
    assert sorted(runs) == sorted((repeat, policy) for repeat in range(3) for policy in POLICIES)
    assert {policy for _, policy in runs[::3]} == set(POLICIES)


@pytest.mark.parametrize(
    ("passages", "violations"),
    [
        ([real(0), real(30), real(60)], 0),
        ([real(0), real(30), warm(59.9)], 1),
        ([real(0, tokens=500), real(1, tokens=500)], 0),
        ([real(0, tokens=500), real(1, tokens=501, read=500)], 1),
        ([real(0, tokens=500), warm(1, tokens=501, read=None)], 1),
    ],
)
def test_a_violation_is_a_request_over_either_limit_in_a_sliding_minute(passages, violations):
    assert use_of(passages, rpm=2, tpm=1_000).violations == violations


@pytest.mark.parametrize(
    ("passages", "useful", "wasted", "prefill"),
    [
        ([warm(0), real(1, read=224)], 1, 0, 276),
        ([warm(0), real(1, read=3)], 0, 1, 497),
        ([warm(0), real(1, "hot-large", read=224)], 0, 1, 276),
        ([warm(0, read=224), real(1, read=224)], 0, 1, 52),
        ([warm(0), warm(1), real(2, read=224), real(3, read=224)], 1, 1, 552),
        ([warm(0, read=None), real(1, read=224)], 0, 0, 276),
    ],
)
def test_a_warm_is_useful_only_if_a_request_read_what_it_computed(
    contract, passages, useful, wasted, prefill
):
    figures = figures_of(passages, contract)
    assert (figures.useful_warms, figures.wasted_warms, figures.total_prefill) == (useful, wasted, prefill)
    assert useful + wasted + figures.cut_off_warms == sum(figures.warmed.values())


async def test_the_limiter_takes_the_engines_counts_and_keeps_a_warm_that_was_cut_off(contract, engine):
    traffic = Traffic(timetable(contract, 0), "salt")
    number = next(number for number, ask in enumerate(traffic.asks) if ask.subject == "dense")
    limiter = Limiter(engine.url, 1, traffic.subject_of)
    async with limiter.serving() as url, aiohttp.ClientSession(url) as client:
        assert (await client.get("/metrics")).status == 200
        reply = await client.post("/v1/chat/completions", json=traffic.prefix("dense") | {"max_tokens": 1})
        usage = (await reply.json())["usage"]
        reply = await client.post("/v1/chat/completions", data=traffic.outgoing(number).body)
        assert b"[DONE]" in await reply.read()
        slow = traffic.prefix("hot-large") | {"simulate": {"seconds": 30}}
        sending = asyncio.ensure_future(client.post("/v1/chat/completions", json=slow))
        async with asyncio.timeout(10):
            while len(limiter.passages) < 3:
                await asyncio.sleep(0.01)
        sending.cancel()
    first, second, cut_off = limiter.passages
    assert (first.is_warm, first.input_tokens, first.read_tokens) == (True, usage["prompt_tokens"], 0)
    assert (second.is_warm, second.subject) == (False, "dense")
    assert second.read_tokens >= 224
    assert (cut_off.subject, cut_off.answered) == ("hot-large", False)
    assert cut_off.input_tokens >= 500


@pytest.mark.parametrize(
    ("policy", "passages", "fault"),
    [
        (BASELINE, [warm(0)], "it sent warms"),
        (PLANNED, [warm(0), warm(1, "hot-large"), warm(2, "cold-large")], "the planner chose"),
        (PLANNED, [], "the planner chose"),
        (LEARNED, [warm(0, "regulated-hot")], "a protected prefix was warmed"),
        (LEARNED, [warm(0, UNKNOWN)], "matched no prompt"),
        (LEARNED, [real(at) for at in range(11)], "1 requests were over a limit"),
        (LEARNED, [real(0, read=None)], "no cached count"),
        (CONTROL, [real(at) for at in range(10)], "drew no violation"),
    ],
)
def test_each_check_can_fail(contract, policy, passages, fault):
    (found,) = faults([run_of(contract, policy, passages)])
    assert fault in found


def test_a_tier_that_carried_nothing_is_a_fault(contract):
    run = run_of(contract, BASELINE, [real(0)])
    assert not faults([replace(run, tier_counters={"bytes": 1})])
    assert "bytes did not rise" in faults([replace(run, tier_counters={"bytes": 0})])[0]


def test_a_handover_needs_pulled_blocks_and_the_same_answer():
    worked = Handover(None, {}, 500, 499, 1_000, 0, "7", "7")
    assert worked.fault is None
    for change in ({"pulled_tokens": 0}, {"pulled_bytes": 0}, {"pulled_unasked": 32}, {"answer": "8"}):
        assert replace(worked, **change).fault


def test_the_table_gives_the_spread_the_losses_and_what_was_not_measured(contract):
    runs = [run_of(contract, BASELINE, [real(0, tokens=100 * (n + 1))], n) for n in range(3)]
    runs += [
        run_of(contract, LEARNED, [warm(0, tokens=200 * (n + 1)), real(1, read=250)], n, 0.05)
        for n in range(3)
    ]
    columns = [table.Column("Made up", runs, "4 runs are still to do"), table.Column("Absent", [], "no GPU")]
    page = table.page(columns, contract, Handover(error="no device"))
    assert page.startswith("| engine (simulated) |")
    assert (
        "| Made up | `demand-only` | 3 | 200 (100 to 300) | 200 (100 to 300) |" + " 0 |" * 4 + " 100 |"
        in page
    )
    assert "| `planned` | 0 |" + " not measured |" * 7 in page
    assert "- Made up, `learned`: total prefill +100.0%.\n" in page
    assert "**Absent: not measured:** no GPU." in page
    assert "**it failed:** no device." in page
    absent = json.loads(table.as_json(columns, contract, "not tried"))["arms"][-1]
    assert (absent["not_measured"], absent["cold_tokens"]) == ("no GPU", None)
    texts = [each.text for each in ElementTree.fromstring(chart(columns))]
    assert {"Absent", "not measured", "200", "400"} <= set(texts)


async def test_only_missing_runs_are_made_and_another_contract_starts_anew(contract, tmp_path, monkeypatch):
    made = []

    async def cut_off_once(_target, contract, repeat, policy, _folder):
        made.append((repeat, policy))
        if len(made) == 3:
            raise RuntimeError("cut off")
        return run_of(contract, policy, [real(0)], repeat)

    monkeypatch.setattr(arms, "measure", cut_off_once)
    with pytest.raises(RuntimeError):
        await arms.complete(None, contract, SavedRuns(tmp_path, contract, 3))
    await arms.complete(None, contract, SavedRuns(tmp_path, contract, 3))
    assert made == schedule(3)[:3] + schedule(3)[2:]
    assert not SavedRuns(tmp_path, contract, 3).missing()
    assert SavedRuns(tmp_path, replace(contract, speed=5), 3).missing() == schedule(3)


@pytest.mark.parametrize(("passages", "status"), [([real(0)], 0), ([warm(0, "regulated-hot")], 1)])
def test_the_command_reports_saved_runs_and_fails_on_a_fault(contract, tmp_path, passages, status):
    SavedRuns(tmp_path / "vllm", contract, 3).add(run_of(contract, LEARNED, passages))
    command = [sys.executable, "-m", "bench.engines.arms", "--no-run", "--json", "--results", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, check=False)
    report = json.loads(done.stdout)
    assert (done.returncode, len(report["faults"])) == (status, status)
    assert "CUDA" in report["arms"][-1]["not_measured"]
    assert report == json.loads((tmp_path / "engines.json").read_bytes())


@pytest.fixture
def brisk(contract):
    """Half the requests and a tighter limit, which leave a busy test machine time to warm."""
    rates = type(contract.plan.limits)
    plan = replace(contract.plan, limits=rates(rpm=5, tpm=20_000), traffic=rates(rpm=3, tpm=8_000))
    return replace(contract, plan=plan, speed=60, minutes=12)


@pytest.mark.parametrize("policy", POLICIES)
async def test_a_policy_keeps_the_contract(brisk, engine, tmp_path, policy):
    run = await measure(engine, brisk, 0, policy, tmp_path)
    assert not faults([run])
    assert bool(run.figures.warmed) == (policy != BASELINE)
    assert run.figures.lost_after or policy != BASELINE
    assert run.figures.cold_tokens == run.arm.cold_tokens  # As the limiter saw them, and as the client did.
    assert msgspec.json.decode(msgspec.json.encode(run), type=Run).figures == run.figures


async def test_with_no_budgets_and_no_label_the_limit_is_broken_and_the_prefix_warmed(
    brisk, engine, tmp_path
):
    candidates = [replace(each, label="internal") for each in brisk.plan.candidates]
    unlabelled = replace(brisk, plan=replace(brisk.plan, candidates=candidates))
    run = await measure(engine, unlabelled, 0, CONTROL, tmp_path)
    assert run.figures.violations
    assert faults([replace(run, contract=brisk)]) == [
        f"Simulated, {CONTROL}, repeat 1: a protected prefix was warmed: regulated-hot"
    ]
