import json
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from tests.loadgen.kv.tiny import torch

# isort: split
from gateway.errors import BadInput
from loadgen.kv import benchmark
from loadgen.kv.arms import ARMS
from loadgen.kv.arms.growpage import GrowPage
from loadgen.kv.cli import app

TINY = ["--model", "tiny-random", "--prompt-tokens", "272", "--output-tokens", "24"]
QUICK = [
    *TINY,
    "--arrival-gap",
    "1",
    "--memory-cap-mib",
    "2",
    "--no-stress",
    "--requests",
    "3",
    "--rounds",
    "1",
    "--cases",
    "1",
]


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
        assert figures["protected_quality"] == figures["protected_quality_in_prompt"] == 0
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


def test_the_default_pool_binds_and_each_round_has_its_own_arrivals(tmp_path):
    flags = ["--output-tokens", 64, "--requests", 12, "--rounds", 2, "--arrival-gap", 3, "--cases", 0]
    kv("run", tmp_path, *TINY, *flags, "--no-stress", "--arm", "ruvllm,streaming")
    reserving, evicting = (result(tmp_path, name) for name in ("ruvllm", "streaming"))
    assert reserving["serving"]["steps_waiting_for_pages"] > 100
    assert evicting["serving"]["steps"] < 0.85 * reserving["serving"]["steps"]
    assert len(set(evicting["samples"]["steps"])) == 2 and "peak_kv_bytes" in evicting["intervals"]
    assert reserving["serving"]["p99_steps"] < reserving["serving"]["steps"] - 20


def test_workers_give_the_figures_of_one_process(tmp_path):
    flags = [*QUICK, "--arm", "random", "--cases", 9]
    kv("run", tmp_path / "one", *flags)
    progress = kv("run", tmp_path / "two", *flags, "--workers", 2).stderr
    assert "round-0-random" in progress and "case-" not in progress
    assert result(tmp_path / "one", "random")["quality"] == result(tmp_path / "two", "random")["quality"]


def test_the_random_control_grows_as_often_as_growpage_on_the_same_work(tmp_path, monkeypatch):
    # A signal that asks for a page on all but the held-out text.
    monkeypatch.setattr(
        GrowPage, "_wants_page", lambda *_: any(tmp_path.glob("*/settings-growpage-random.*"))
    )
    kv("run", tmp_path, *QUICK, "--output-tokens", 64, "--arm", "growpage,growpage-random")
    signal, control = (result(tmp_path, name) for name in ("growpage", "growpage-random"))
    assert control["manifest"]["arm"]["settings"]["rate"] == 0
    for part in ("serving", "quality"):
        assert control[part]["page_grants"] == signal[part]["page_grants"] > 0


def test_arms_run_at_half_precision(tmp_path):
    names = "ruvllm-pages,combined,twinkv-snapkv,headwise"
    kv("run", tmp_path, *QUICK, "--dtype", "bfloat16", "--arm", names)
    assert all(result(tmp_path, name)["serving"]["outcomes"] == {"completed": 3} for name in names.split(","))


@pytest.mark.parametrize("name", ["ruvllm-both", "inertia-lazy", "headwise-sinks"])
def test_stress_ends_in_queueing_or_a_counted_refusal(tmp_path, name):
    kv("run", tmp_path, *TINY, "--arm", name, "--rounds", 0, "--cases", 0, "--starvation-seconds", 1e6)
    stress = result(tmp_path, name)["stress"]
    # Windows bound the prefill, so the prompt that is larger than the pool fits.
    huge = {"completed": 10} if "headwise" in name else {"completed": 9, "refused: larger than the pool": 1}
    assert {title: figures["outcomes"] for title, figures in stress.items()} == {
        "burst": {"completed": 16, "refused: queue full": 8},
        "long-outputs": {"completed": 2},
        "prefix-churn": {"completed": 12},
        "tiny-and-huge": huge,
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


def test_cases_and_rounds_that_are_run_apart_make_one_result(tmp_path):
    def pieces(part):
        progress = kv("run", tmp_path, *QUICK, "--arm", "random", "--only", part).stderr
        return [line.split(":")[0] for line in progress.splitlines()]

    assert pieces("cases") == ["settings-random", "case-0"]
    scored = result(tmp_path, "random")
    assert scored["tokens_per_second"] is None and scored["general_quality"] is not None
    assert pieces("rounds") == ["round-0-random"]
    assert pieces("cases,stress") == []
    both = result(tmp_path, "random")
    assert both["quality"] == scored["quality"] and both["tokens_per_second"] > 0


def test_results_can_be_read_while_a_run_goes_on(tmp_path, monkeypatch):
    saved, score_cases = [], benchmark.score_cases

    def looking(*arguments):
        saved.append(result(tmp_path, "random")["manifest"]["setup"]["cases"])
        return score_cases(*arguments)

    monkeypatch.setattr(benchmark, "score_cases", looking)
    kv("run", tmp_path, *QUICK, "--arm", "random", "--cases", 9)
    assert saved == [0, 8]


def test_the_report_says_when_cases_overlap(tmp_path):
    (text := tmp_path / "text.txt").write_text("word " * 800)
    flags = [*QUICK, "--arm", "on-demand", "--rounds", 0, "--text", text]
    assert "overlap" not in kv("run", tmp_path, *flags, "--cases", 11).stdout
    assert "room for only 11 cases" in kv("run", tmp_path, *flags, "--cases", 12).stdout


def test_the_report_gives_the_gates_verdict_and_says_if_stress_was_left_out(tmp_path):
    kv("run", tmp_path, *QUICK, "--arm", "ruvllm,random")

    def verdicts(**changes):
        for name, own in (("ruvllm", {}), ("random", {"tokens_per_second": 2, **changes})):
            figures = ("tokens_per_second", "p99_seconds", "general_quality")
            keys = dict.fromkeys(("protected_quality", "protected_quality_in_prompt"), 90)
            points = dict.fromkeys(figures, 1) | keys | {"samples": {}, "intervals": {}} | own
            (tmp_path / f"{name}.json").write_text(json.dumps(result(tmp_path, name) | points))
        return kv("report", tmp_path).stdout.splitlines()[-1].strip("| ").split(" | ")[-3:]

    assert verdicts() == ["promote: not stressed"] * 3
    assert verdicts(protected_quality=0) == ["reject: key", "promote: not stressed", "reject: key"]
    assert verdicts(protected_quality=0, protected_quality_in_prompt=0) == ["reject: key"] * 3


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
        (["--only", "cases,speed"], "--only speed: not one of cases"),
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
