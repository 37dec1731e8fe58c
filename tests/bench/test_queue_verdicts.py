"""The queue's benchmarks can go against it, and can go on where they stopped."""

import pytest
from msgspec.structs import replace

from bench.queue import engines, sockets
from bench.queue.outcomes import Outcome, Outcomes

PLAIN = Outcome([6.0], failures=0, seconds=10, prefilled=1000, input_tokens=1000, read_tokens=0, load=0)


@pytest.mark.parametrize(
    ("workload", "baseline", "changes", "verdict"),
    [
        ("sessions", "arrival", {"prefilled": 740}, "met"),
        ("sessions", "arrival", {"prefilled": 760}, "missed"),
        ("sessions", "arrival", {"prefilled": 100, "failures": 1}, "undecided"),
        ("short", "arrival", {"seconds": 10.4}, "met"),
        ("short", "arrival", {"seconds": 10.6}, "missed"),
        ("long", "no-steps", {"first_tokens": [5.0], "steps": 3}, "met"),
        ("long", "no-steps", {"first_tokens": [7.0], "steps": 3}, "missed"),
        ("long", "no-steps", {"first_tokens": [5.0]}, "undecided"),
    ],
)
def test_an_engines_verdict(workload, baseline, changes, verdict):
    ours, theirs = (engines.Case("vllm", workload, arm) for arm in ("cache-aware", baseline))
    (line,) = engines.verdicts({ours: {0: replace(PLAIN, **changes)}, theirs: {0: PLAIN, 1: PLAIN}})
    assert line.endswith(f": {verdict}.")


@pytest.mark.parametrize(
    ("mean", "failures", "verdict"), [(2, 0, "met"), (2.1, 0, "missed"), (1, 1, "missed")]
)
def test_a_verdict_over_sockets(mean, failures, verdict):
    (line,) = sockets.verdicts(
        {"three": replace(PLAIN, first_tokens=[mean], failures=failures), "smg": PLAIN}
    )
    assert line.endswith(f": {verdict}.")


def test_only_a_resumed_benchmark_keeps_what_was_measured(tmp_path):
    Outcomes(tmp_path, resume=False)["first"] = PLAIN
    resumed = Outcomes(tmp_path, resume=True)
    assert ("first" in resumed, "second" in resumed, resumed["first"]) == (True, False, PLAIN)
    assert "first" not in Outcomes(tmp_path, resume=False)
