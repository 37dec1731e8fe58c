"""A run's results as Markdown tables."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from gateway.errors import BadInput
from loadgen.kv.gate import GAINS, Check, Question, Result, decide, read_json, read_result
from loadgen.kv.plot import draw
from loadgen.kv.results import Figures

# The baseline, and the control that has its precision raised and its reservation taken away.
BASELINES = ("ruvllm", "on-demand")
SHORT_NAMES = {
    "general_quality": "text",
    "p99_seconds": "p99",
    "protected_quality": "key",
    "protected_quality_in_prompt": "key",
    "starved": "starved",
    "stress": "stress",
}


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _number(figure: float | None, style: str, unit: float = 1) -> str:
    return "not measured" if figure is None else format(figure / unit, style)


def _verdict(baseline: Result, candidate: Result, question: Question) -> str:
    decision = decide(baseline, candidate, question)
    status = "fail" if decision.verdict == "reject" else decision.verdict
    keys = [check.key for check in decision.checks if check.status == status]
    gains = [check.status for check in decision.checks[: len(GAINS)]]
    causes = ["gain"] if status in gains and set(gains) <= {"fail", status} else []
    causes += dict.fromkeys(SHORT_NAMES[key] for key in keys if key in SHORT_NAMES)
    if decision.verdict == "promote" and not candidate.stress:
        causes.append("not stressed")
    return f"{decision.verdict}: {', '.join(causes)}" if causes else decision.verdict


def _change(check: Check | None) -> str:
    if check is None or check.change is None:
        return "not measured"
    interval = f" ({check.interval[0]:+.1f} to {check.interval[1]:+.1f})" if check.interval else ""
    return f"{check.change:+.1f}{interval}"


def _verdicts_table(baseline: str, gated: dict[str, Result]) -> str:
    columns = {
        "tokens_per_second": "tokens/s %",
        "peak_kv_bytes": "peak KV %",
        "p99_seconds": "p99 %",
        "general_quality": "text",
        "protected_quality": "key, asked after",
        "protected_quality_in_prompt": "key, in prompt",
    }
    rows = []
    for name in (name for name in gated if name != baseline):
        checks = {check.key: check for check in decide(gated[baseline], gated[name]).checks}
        verdicts = [_verdict(gated[baseline], gated[name], asked) for asked in Question]
        rows.append([name, *(_change(checks.get(key)) for key in columns), *verdicts])
    verdict_titles = "verdict, asked after", "verdict, in prompt", "verdict, both"
    return _table([f"against {baseline}", *columns.values(), *verdict_titles], rows)


def _serving_table(results: dict[str, Figures]) -> str:
    columns = {
        "steps": ("steps", ".0f", 1),
        "seconds": ("seconds", ".1f", 1),
        "policy_seconds": ("of them in the policy", ".1f", 1),
        "tokens_per_second": ("tokens/s", ".1f", 1),
        "p99_steps": ("p99 steps", ".0f", 1),
        "p99_seconds": ("p99 s", ".1f", 1),
        "steps_waiting_for_pages": ("steps with a wait for pages", ".0f", 1),
        "preemptions": ("preempted", ".1f", 1),
        "peak_kv_bytes": ("peak KV MiB", ".1f", 2**20),
        "mean_request_bytes": ("MiB a request", ".1f", 2**20),
        "peak_load_average": ("machine's load", ".1f", 1),
    }
    return _figures_table(columns, {name: result | result["serving"] for name, result in results.items()})


def _quality_table(results: dict[str, Figures]) -> str:
    columns = {
        "kept_share": ("kept %", ".0f", 0.01),
        "general_quality": ("text %", ".1f", 1),
        "kl": ("KL", ".3f", 1),
        "far_copy": ("far copy %", ".0f", 1),
        "protected_quality": ("key %, asked after", ".1f", 1),
        "protected_quality_in_prompt": ("key %, in prompt", ".1f", 1),
    }
    return _figures_table(columns, {name: result | result["quality"] for name, result in results.items()})


def _figures_table(columns: Mapping[str, tuple[str, str, float]], arms: dict[str, Figures]) -> str:
    """Each column is a key, with its title, format and unit."""
    rows = [
        [name, *(_number(figures.get(key), style, unit) for key, (_, style, unit) in columns.items())]
        for name, figures in arms.items()
    ]
    return _table(["arm", *(title for title, _, _ in columns.values())], rows)


def _stress_cell(figures: Figures) -> str:
    counts = {
        "refused": figures["failures"] - figures["ooms"] - figures.get("policy_errors", 0),
        "failed in the policy": figures.get("policy_errors", 0),
        "out of memory": figures["ooms"],
        "preempted": figures["preemptions"],
        "denied a page": figures["page_fallbacks"],
        "starved": figures["starved"],
        "pages leaked": figures["leaked_pages"],
    }
    served = f"{figures['requests'] - figures['failures']} served"
    return ", ".join([served, *(f"{count} {name}" for name, count in counts.items() if count)])


def _stress_table(stressed: dict[str, Figures]) -> str:
    titles = next(iter(stressed.values()))
    rows = [[name, *(_stress_cell(arm[title]) for title in titles)] for name, arm in stressed.items()]
    return _table(["under stress", *titles], rows)


def bridge_table(result: Figures) -> str:
    def change(interval: Any) -> str:
        return f"{interval[0]:+.1f} to {interval[1]:+.1f}" if interval else "not measured"

    header = [
        "target's cache",
        "first token s",
        "text %",
        "change in text",
        "KL",
        "far copy %",
        "key %",
        "map MiB",
    ]
    rows = [
        [
            name,
            _number(figures["first_token_seconds"], ".2f"),
            _number(figures["general_quality"], ".1f"),
            change(figures["general_quality_change"]) if figures["map_bytes"] else "",
            _number(figures["kl"], ".3f"),
            _number(figures["far_copy"], ".0f"),
            _number(figures["protected_quality"], ".0f"),
            _number(figures["map_bytes"], ".0f", 2**20) if figures["map_bytes"] else "",
        ]
        for name, figures in result["methods"].items()
    ]
    return f"Evidence: {result['evidence']}. Cases: {result['cases']}.\n\n{_table(header, rows)}"


def _render(folder: Path) -> tuple[str, dict[str, Figures]]:
    paths = {name: folder / f"{name}.json" for name in read_json(folder / "journal" / "plan.json")["arms"]}
    gated = {name: read_result(path) for name, path in paths.items() if path.exists()}
    if not (results := {name: read_json(paths[name]) for name in gated}):
        return "No arm has a result yet.", results
    first = next(iter(results.values()))
    setup = first["manifest"]["setup"]
    parts = [
        f"{setup['model']} on {first['manifest']['environment']['device_name']}, {setup['clock']} clock. "
        f"Evidence: {first['evidence']}. Cases: {setup['cases']}. "
        f"Timed rounds: {setup['rounds']}, of {setup['requests']} requests.",
    ]
    if (distinct := first.get("distinct_cases", setup["cases"])) < setup["cases"]:
        parts.append(
            f"The text has room for only {distinct} cases and the rest overlap them, so the intervals "
            "on quality may be too narrow. Give a longer one with --text."
        )
    if setup["rounds"]:
        parts.append(_serving_table(results))
    if setup["cases"]:
        parts.append(_quality_table(results))
    parts += [_verdicts_table(name, gated) for name in BASELINES if name in gated and len(gated) > 1]
    if stressed := {name: result["stress"] for name, result in results.items() if result["stress"]}:
        parts.append(_stress_table(stressed))
    return "\n\n".join(parts), results


def write_report(folder: Path, plot: Path | None) -> None:
    try:
        tables, results = _render(folder)
    except (KeyError, TypeError) as error:
        raise BadInput(f"{folder}: not the results of `loadgen kv run`: {error!r}") from error
    print(tables)
    if plot:
        try:
            plot.write_text(draw(results), encoding="utf-8")
        except OSError as error:
            raise BadInput(f"{plot}: {error.strerror}") from error
