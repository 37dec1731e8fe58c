import json
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from tests.loadgen.kv.tiny import torch

# isort: split
from gateway.errors import BadInput
from loadgen.kv.arms import ARMS, STRESSED_ARMS
from loadgen.kv.cli import app

TINY = ["--model", "tiny-random", "--prompt-tokens", "272", "--output-tokens", "24"]
QUICK = [*TINY, "--memory-cap-mib", "2", "--no-stress", "--requests", "3", "--rounds", "1", "--cases", "1"]


def kv(*arguments):
    outcome = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert outcome.exit_code == 0, outcome.output
    return outcome


def result(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


def test_every_arm_runs_and_is_reported(tmp_path):
    kv("run", tmp_path, *QUICK, "--price-per-hour", 3.6)
    results = {name: result(tmp_path, name) for name in ARMS}
    for figures in results.values():
        assert figures["evidence"] == "simulated"
        assert figures["tokens_per_second"] > 0 and figures["starved"] == 0
        serving = figures["serving"]
        assert serving["outcomes"] == {"completed": 3} and serving["leaked_pages"] == 0
        assert serving["usd_per_million_tokens"] == pytest.approx(1000 / figures["tokens_per_second"])
    for name in ("full", "on-demand"):
        assert results[name]["quality"]["kl"] < 1e-6 and results[name]["quality"]["agreement"] == 100
    assert results["random"]["quality"]["kl"] > 0.01
    peaks = [results[name]["peak_kv_bytes"] for name in ("inertia-lazy-90", "on-demand", "ruvllm")]
    assert peaks == sorted(set(peaks))
    assert results["on-demand"]["serving"]["hit_rate"] > results["ruvllm"]["serving"]["hit_rate"] == 0

    tables = kv("report", tmp_path, "--plot", tmp_path / "plot.svg").stdout
    assert all(f"| {name} |" in tables for name in ARMS) and "refused" not in tables
    assert set(ARMS) <= {element.text for element in ElementTree.parse(tmp_path / "plot.svg").iter()}


def test_arms_run_at_half_precision(tmp_path):
    names = "ruvllm,combined,twinkv-snapkv,headwise"
    kv("run", tmp_path, *QUICK, "--dtype", "bfloat16", "--arm", names)
    assert all(result(tmp_path, name)["serving"]["outcomes"] == {"completed": 3} for name in names.split(","))


@pytest.mark.parametrize("name", STRESSED_ARMS)
def test_stress_ends_in_queueing_or_a_counted_refusal(tmp_path, name):
    kv("run", tmp_path, *TINY, "--arm", name, "--rounds", 0, "--cases", 0, "--starvation-seconds", 1e6)
    stress = result(tmp_path, name)["stress"]
    assert {title: figures["outcomes"] for title, figures in stress.items()} == {
        "burst": {"completed": 16, "refused: queue full": 8},
        "long-outputs": {"completed": 2},
        "prefix-churn": {"completed": 12},
        "tiny-and-huge": {"completed": 9, "refused: larger than the pool": 1},
        "memory-pressure": {"completed": 5},
        "malformed-telemetry": {"completed": 3, "refused: bad lengths": 4},
        "starvation": {"completed": 17},
    }
    assert not any(figures["leaked_pages"] for figures in stress.values())
    assert stress["malformed-telemetry"]["malformed_telemetry"] > 100
    assert result(tmp_path, name)["tokens_per_second"] is None


@pytest.mark.parametrize(
    "flags", [["--starvation-seconds", 1e-9], ["--memory-cap-mib", 0.01, "--block-size", 1024]]
)
def test_requests_that_wait_too_long_or_never_finish_count_as_starved(tmp_path, flags):
    kv("run", tmp_path, *QUICK, "--arm", "full", *flags)
    assert result(tmp_path, "full")["starved"] == 3


def test_a_run_resumes_and_refuses_other_settings(tmp_path):
    assert "Out of time" in kv("run", tmp_path, *QUICK, "--arm", "random", "--minutes", 0).stderr
    kv("run", tmp_path, *QUICK, "--arm", "random")
    progress = kv("run", tmp_path, *QUICK, "--arm", "random", "--cases", 2).stderr
    assert [line.split(":")[0] for line in progress.splitlines()] == ["case-1"]
    assert len(result(tmp_path, "random")["samples"]["general_quality"]) == 2
    with pytest.raises(BadInput, match=r"setup\.seed"):
        kv("run", tmp_path, *QUICK, "--arm", "random", "--seed", 1)


def test_a_result_is_rerun_from_its_manifest(tmp_path):
    kv("run", tmp_path / "a", *QUICK, "--arm", "full,random", "--seed", 7, "--block-size", 8)
    assert "warning" not in kv("rerun", tmp_path / "a" / "random.json", tmp_path / "b", "--no-stress").stderr
    first, second = (result(tmp_path / folder, "random") for folder in "ab")
    for key in ("manifest", "peak_kv_bytes", "general_quality", "quality"):
        assert first[key] == second[key]


def test_a_bridge_from_a_model_to_itself_loses_almost_nothing(tmp_path):
    table = kv("bridge", tmp_path, *TINY, "--source", "tiny-random", "--texts", 2, "--cases", 2).stdout
    methods = result(tmp_path, "bridge")["methods"]
    for name in ("cachebridge", "all-heads"):
        assert 0 < methods[name]["kl"] < 0.02 and f"| {name} |" in table


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--arm", "lru"], "not one of ruvllm"),
        (["--block-size", 0], "--block-size: Expected `int` >= 1"),
        (["--device", "tpu"], "--device"),
        (["--prompt-tokens", 9000], "8,192 positions"),
        (["--text", "absent.txt"], "absent.txt: cannot be read"),
        (["--text", __file__, "--prompt-tokens", 4000], "these lengths need"),
        pytest.param(
            ["--device", "cuda"],
            "no CUDA device",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="there is one"),
        ),
    ],
)
def test_bad_input_names_its_cause(tmp_path, flags, cause):
    with pytest.raises(BadInput, match=cause):
        kv("run", tmp_path, *QUICK, *flags)
