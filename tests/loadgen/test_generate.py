import json
import subprocess
import sys

import pytest

from loadgen.cli import COMMANDS
from loadgen.traces import read_trace
from tests.loadgen.traces.samples import assert_well_formed


def loadgen(*arguments):
    command = [sys.executable, "-c", "from loadgen.cli import main; main()", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def generated(*arguments):
    result = loadgen("generate", *arguments)
    assert (result.returncode, result.stderr) == (0, "")
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.mark.parametrize("scenario", ["agents", "chat", "shared documents", "bursts", "churn"])
def test_a_scenario_reads_with_no_flags_and_repeats_prefixes(tmp_path, scenario):
    path = tmp_path / "trace.jsonl.gz"
    assert loadgen("generate", *scenario.split(), "-o", path).returncode == 0
    trace = read_trace(path)
    assert_well_formed(trace)
    assert 3000 < trace.requests[-1].at <= 3600
    assert len({request.chain[1] for request in trace.requests}) < 0.9 * len(trace.requests)


def test_the_seed_decides_the_trace():
    first = generated("shared_docs", "--requests", 40, "--seed", 1)
    assert len(first) == 40
    assert first == generated("Shared Documents", "--requests", 40, "--seed", 1)
    assert first != generated("shared-documents", "--requests", 40, "--seed", 2)


def test_size_multiplies_the_traffic():
    small, large = (generated("documents", "--duration", 1800, "--size", size) for size in (1, 4))
    assert 3 < len(large) / len(small) < 5


def test_churn_returns_to_the_hot_prefixes_after_each_burst_and_quiet_spell():
    rows = generated("churn", "--hot", 1, "--burst", 2, "--gap", 1, "--quiet", 30, "--duration", 70)
    hot = [row["timestamp"] / 1000 for row in rows if row["hash_ids"][0] == 0]
    assert [row["timestamp"] / 1000 for row in rows] == [0, 1, 2, 3, 4, 35, 36, 37, 68, 69, 70]
    assert hot == [0, 1, 2, 35, 68]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["storm"], "unknown scenario 'storm'"),
        (["chat", "--size", "nan"], "--size"),
        (["chat", "--hot", "9"], "only to churn"),
        (["chat", "-o", "."], "Is a directory"),
    ],
)
def test_bad_input_exits_2_with_one_line(arguments, cause):
    result = loadgen("generate", *arguments)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert cause in result.stderr


def test_help_lists_every_command():
    result = loadgen("--help")
    assert result.returncode == 0
    assert all(name in result.stdout for name in COMMANDS)
