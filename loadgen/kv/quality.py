"""Teacher-forced quality: every arm reads the same true tokens after one prefill."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from loadgen.kv.arms.base import KvPolicy, Settings
from loadgen.kv.cache import Cache, Store
from loadgen.kv.corpus import Case, Corpus
from loadgen.kv.manifest import Setup
from loadgen.kv.model import Model
from loadgen.kv.results import Figures, mean_figures
from loadgen.kv.step import OBSERVED_QUERIES, Span, next_chunk, run_step

CALIBRATION_CASES = 2
SCORED_TOGETHER = 16  # Tokens scored in one call: more would not fit in a CPU's cache.

Arm = tuple[type[KvPolicy], Settings]


class Scorecard:
    """Compares an arm's logits, as they come, with the true tokens and with a reference's logits."""

    def __init__(self, case: Case, reference: Tensor) -> None:
        self._case = case
        self._reference = reference
        self._truth = torch.tensor(case.continuation, device=reference.device)
        self._outcomes = torch.zeros((4, len(reference)), dtype=torch.float64, device=reference.device)
        self._scored = 0

    def add(self, logits: Tensor) -> None:
        for part in logits.split(SCORED_TOGETHER):  # type: ignore[no-untyped-call, unused-ignore]
            self._add(part)

    def _add(self, logits: Tensor) -> None:
        tokens = slice(self._scored, self._scored + len(logits))
        truth, reference = self._truth[tokens], self._reference[tokens].log_softmax(-1)
        chosen, shortfall = logits.argmax(-1), reference - logits.log_softmax(-1)
        divergence, extra_loss = (
            (reference.exp() * shortfall).sum(-1),
            shortfall.gather(1, truth[:, None])[:, 0],
        )
        outcomes = [chosen == truth, chosen == reference.argmax(-1), divergence, extra_loss]
        self._outcomes[:, tokens] = torch.stack(outcomes)
        self._scored = tokens.stop

    def figures(self) -> Figures:
        case = self._case
        right, agrees, divergence, extra_loss = self._outcomes.cpu()
        return {
            "general_quality": 100 * float(right[case.text].mean()),
            "far_copy": 100 * float(right[case.copy].mean()),
            # Every forced token being the likeliest is the same as greedy decoding giving the key.
            "protected_quality": 100 * float(right[case.key].all()),
            "agreement": 100 * float(agrees[case.text].mean()),
            "kl": float(divergence[case.text].mean()),
            "extra_loss": float(extra_loss[case.text].mean()),
        }


def _prefill_together(
    caches: list[Cache], policies: list[KvPolicy], prompts: list[list[int]], chunk: int
) -> list[tuple[Tensor, Tensor]]:
    finished: dict[int, tuple[Tensor, Tensor]] = {}
    while unfinished := [row for row in range(len(caches)) if row not in finished]:
        spans = []
        for row in unfinished:
            rest = prompts[row][caches[row].seen :]
            spans.append(Span(caches[row], rest[: next_chunk(len(rest), chunk)], policies[row].windows()))
        for row, logits, queries in zip(unfinished, *run_step(spans), strict=True):
            policies[row].after_chunk(caches[row])
            if caches[row].seen == len(prompts[row]):
                finished[row] = logits[None], queries
    return [finished[row] for row in range(len(caches))]


def prefill(cache: Cache, policy: KvPolicy, prompt: list[int], chunk: int) -> tuple[Tensor, Tensor]:
    """The logits that follow the prompt, and its last queries."""
    return _prefill_together([cache], [policy], [prompt], chunk)[0]


def _force_together(
    caches: list[Cache], policies: list[KvPolicy], texts: list[list[int]], chunk: int
) -> Iterator[tuple[int, Tensor]]:
    for start in range(0, max(map(len, texts)), chunk):
        rows = [row for row, text in enumerate(texts) if start < len(text)]
        spans = [
            Span(caches[row], texts[row][start : start + chunk], policies[row].windows()) for row in rows
        ]
        logits, _ = run_step(spans, every_token=True)
        for row, part in zip(
            rows, logits.split_with_sizes([len(span.tokens) for span in spans]), strict=True
        ):
            policies[row].after_chunk(caches[row])
            yield row, part


def force(cache: Cache, policy: KvPolicy, tokens: list[int], chunk: int) -> Iterator[Tensor]:
    """The logits after every token, for a policy that decides nothing between them."""
    for _, logits in _force_together([cache], [policy], [tokens], chunk):
        yield logits


def policy_for(case: Case, setup: Setup, kind: type[KvPolicy], settings: Settings) -> KvPolicy:
    random = np.random.default_rng([setup.seed, *case.continuation])
    return kind(prompt_tokens=len(case.prompt), max_tokens=len(case.continuation), random=random, **settings)


def roomy_store(model: Model, setup: Setup, case: Case, caches: int) -> Store:
    """Pressure is for the serving runs."""
    longest = len(case.prompt) + len(case.continuation) + 2 * setup.block_size + 64
    return Store(model, caches * longest * model.token_bytes, setup.block_size)


@dataclass(frozen=True)
class _Trial:
    """One arm on one case."""

    policy: KvPolicy
    cache: Cache
    card: Scorecard
    forced: list[int]


def _decode_together(trials: list[_Trial]) -> None:
    unscored: list[list[Tensor]] = [[] for _ in trials]
    for step in range(max((len(trial.forced) for trial in trials), default=0)):
        active = [pair for pair in zip(trials, unscored, strict=True) if step < len(pair[0].forced)]
        spans = [Span(trial.cache, [trial.forced[step]], trial.policy.windows()) for trial, _ in active]
        for (trial, kept), logits, queries in zip(active, *run_step(spans), strict=True):
            trial.policy.after_decode(trial.cache, queries)
            kept.append(logits)
            if len(kept) == SCORED_TOGETHER or step == len(trial.forced) - 1:
                trial.card.add(torch.stack(kept))
                kept.clear()


class _Stems:
    """The prompts of some cases but for their ends, prefilled once for all arms and both protocols."""

    def __init__(self, model: Model, setup: Setup, cases: list[Case], arms: list[Arm]) -> None:
        samples = [policy_for(cases[0], setup, *arm) for arm in arms]
        held = sum(policy.decides_while_decoding + (not policy.exact_prefill) for policy in samples)
        longest = max(cases, key=lambda case: len(case.prompt) + len(case.continuation))
        store = roomy_store(model, setup, longest, len(cases) * (2 + held))

        def prefilled(policies: list[KvPolicy]) -> list[Cache]:
            caches, stems = [Cache(store) for _ in cases], [case.prompt[:-OBSERVED_QUERIES] for case in cases]
            _prefill_together(caches, policies, stems, setup.prefill_chunk)
            return caches

        self.exact = prefilled([policy_for(case, setup, KvPolicy, {}) for case in cases])
        self.by_arm = [
            self.exact
            if arm[0].exact_prefill
            else prefilled([policy_for(case, setup, *arm) for case in cases])
            for arm in arms
        ]


def _score_together(
    model: Model, setup: Setup, cases: list[Case], arms: list[Arm], stems: _Stems | None = None
) -> list[list[Figures]]:
    """By arm, then by case."""
    chunk, prompts = setup.prefill_chunk, [case.prompt for case in cases]
    forced = [case.continuation[:-1] for case in cases]
    exact, *by_arm = ([policy_for(case, setup, *arm) for case in cases] for arm in [(KvPolicy, {}), *arms])
    stems = stems or _Stems(model, setup, cases, arms)
    shared = [cache.fork() for cache in stems.exact]
    prefilled = _prefill_together(shared, exact, prompts, chunk)
    whole, parts = [cache.fork() for cache in shared], [[first] for first, _ in prefilled]
    for row, logits in _force_together(whole, exact, forced, chunk):
        parts[row].append(logits)
    references = [torch.cat(parts.pop(0)) for _ in cases]
    for cache in whole:
        cache.release()

    def start(policies: list[KvPolicy], own_stems: list[Cache]) -> list[_Trial]:
        own = not policies[0].exact_prefill
        caches = [cache.fork() for cache in (own_stems if own else shared)]
        trials = list(map(_Trial, policies, caches, map(Scorecard, cases, references), forced))
        starts = _prefill_together(caches, policies, prompts, chunk) if own else prefilled
        for trial, (first, queries) in zip(trials, starts, strict=True):
            trial.policy.after_prefill(trial.cache, queries)
            trial.card.add(first)
        if not policies[0].decides_while_decoding:
            # The policy that does nothing made the references. `full` is the check that they can be matched.
            known = ((row, reference[1:]) for row, reference in enumerate(references))
            is_reference = type(policies[0]) is KvPolicy
            for row, logits in known if is_reference else _force_together(caches, policies, forced, chunk):
                trials[row].card.add(logits)
            for cache in caches:
                cache.release()
        return trials

    started = list(map(start, by_arm, stems.by_arm))
    _decode_together([trial for trials in started for trial in trials if trial.policy.decides_while_decoding])
    for cache in [*shared, *(trial.cache for trial in chain(*started))]:
        cache.release()
    return [list(map(_figures, trials)) for trials in started]


def _figures(trial: _Trial) -> Figures:
    kept_share = float(trial.cache.lengths.mean()) / trial.cache.seen
    return {**trial.card.figures(), **trial.policy.counts, "kept_share": kept_share}


def score_case(model: Model, setup: Setup, case: Case, arms: list[Arm]) -> list[Figures]:
    """Each arm's figures and counts, against a cache that keeps everything."""
    return [figures for [figures] in _score_together(model, setup, [case], arms)]


def score_cases(model: Model, setup: Setup, cases: list[Case], arms: list[Arm]) -> list[list[Figures]]:
    """For each case, each arm's figures under both pass-key protocols."""

    def rehearse(kind: type[KvPolicy], settings: Settings) -> Figures:
        return mean_figures(_score_together(model, setup, cases, [(kind, settings)])[0])

    arms = [(kind, kind.match(settings, rehearse)) for kind, settings in arms]
    stems = _Stems(model, setup, cases, arms)
    after = _score_together(model, setup, cases, arms, stems)
    in_prompt = _score_together(model, setup, [case.asked_in_prompt() for case in cases], arms, stems)
    for figures, other in zip(chain(*after), chain(*in_prompt), strict=True):
        figures["protected_quality_in_prompt"] = other["protected_quality"]
    return [list(by_arm) for by_arm in zip(*after, strict=True)]


@dataclass(frozen=True)
class Calibration:
    """The held-out end of the text, as arms see it."""

    model: Model
    setup: Setup
    corpus: Corpus

    @property
    def prompts(self) -> list[list[int]]:
        length = self.setup.prompt_tokens
        return [self.corpus.passage(index, length, held_out=True) for index in range(CALIBRATION_CASES)]

    def try_out(self, policies: list[Arm]) -> list[Figures]:
        cases = [self.corpus.case(index, held_out=True) for index in range(CALIBRATION_CASES)]
        return [mean_figures(figures) for figures in _score_together(self.model, self.setup, cases, policies)]
