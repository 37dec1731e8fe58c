"""Whole replays through real gateways."""

import asyncio
import signal
import sys

import psutil
import pytest

from loadgen.provider.server import Provider
from loadgen.provider.settings import Settings
from loadgen.replay.options import Hooks, Options
from loadgen.replay.run import run_replay
from loadgen.traces import read_trace
from tests.loadgen.replay.command import LAUNCH, report_of, turn, write_rows

CONVERSATIONS = 4
HISTORY_TOKENS = 8 * 512


@pytest.fixture
def pauses(tmp_path):
    """Conversations that each come back after one and a half TTLs, far from any refresh or expiry."""
    histories = [list(range(100 * n, 100 * n + 8)) for n in range(1, CONVERSATIONS + 1)]
    rows = [turn(0, *history) for history in histories] + [turn(420, *history, 0) for history in histories]
    return write_rows(tmp_path / "pauses.jsonl", rows)


async def test_replay_its_recording_and_a_simulation_agree(pauses, tmp_path):
    record, page = tmp_path / "day.jsonl", tmp_path / "report.html"
    live = await report_of(
        "replay", pauses, "--policy", "fixed", "--speed", 40, "--record", record, "--html", page
    )
    baseline, fixed = live["arms"]
    assert (live["evidence"], baseline["policy"], baseline["read_tokens"]) == ("simulated", "demand-only", 0)
    assert (fixed["warms"], fixed["useful_warm_hits"], fixed["wasted_writes"]) == (
        CONVERSATIONS,
        CONVERSATIONS,
        0,
    )
    assert fixed["read_tokens"] == CONVERSATIONS * HISTORY_TOKENS
    assert fixed["gateway"]["network_bytes"] > 4 * fixed["input_tokens"]
    assert "built-in simulated provider" in page.read_text()
    for trace in (pauses, record):
        simulated = await report_of("simulate", trace, "--policy", "fixed")
        for measured, predicted in zip(live["arms"], simulated["arms"], strict=True):
            assert (measured["failures"], measured["quota_violations"]) == (0, 0)
            for key in (
                "input_tokens",
                "read_tokens",
                "write_tokens",
                "warm_tokens",
                "captured_value",
                "cost",
            ):
                assert measured[key] == pytest.approx(predicted[key], rel=0.02), key


@pytest.mark.parametrize("command", [("simulate",), ("replay", "--speed", 40)])
async def test_an_unmarked_trace_reads_the_cache_only_in_the_arm_that_adds_markers(tmp_path, command):
    trace = write_rows(tmp_path / "t.jsonl", [turn(60 * n, *range(8 + n)) for n in range(4)])
    report = await report_of(*command, trace, "--policy", "fixed", "--unmarked", "--markers", "add")
    baseline, marked = report["arms"]
    assert (baseline["read_tokens"], baseline["cost"]) == (0, baseline["input_tokens"])
    assert marked["read_tokens"] == pytest.approx((8 + 9 + 10) * 512, rel=0.02)


async def test_arms_on_one_upstream_share_no_cache_and_its_refusals_are_violations(tmp_path):
    trace = read_trace(write_rows(tmp_path / "trace.jsonl", [turn(0, 1, 2, 3), turn(0, 4, 5, 6)]))
    settings = Settings(rpm=3, period=3600, limit_headers=False)
    started = []

    async def before_arm(policy):
        started.append(policy)

    async with Provider(settings) as provider:
        options = Options(upstreams=[provider.url], client="aiohttp", upstream_config={"attempts": 1})
        first, second = (await run_replay(trace, options, Hooks(before_arm=before_arm))).report.arms
    assert started == ["demand-only", "learned"]
    assert (first.read_tokens, first.failures, first.quota_violations) == (0, 0, 0)
    assert (second.read_tokens, second.failures, second.quota_violations) == (0, 1, 1)


async def test_sigterm_leaves_no_server_behind(pauses):
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", LAUNCH, "replay", pauses)
    while len(servers := psutil.Process(process.pid).children()) < 2:
        await asyncio.sleep(0.1)
    process.send_signal(signal.SIGTERM)
    assert await process.wait() == 130
    assert not any(server.is_running() for server in servers)
