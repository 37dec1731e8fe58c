"""TwinKV (arXiv 2608.27128), which repairs another policy's choice and saves no memory itself.

An evicted token with no near-duplicate key left in the cache takes the place of a kept one that has one.

Departures: only the paper's abstract was to hand, so this follows the description of RuVector's port,
with its recheck of each swap. It runs per lane, on keys after RoPE, once, before anything is freed.
The threshold is chosen on held-out text.
"""

from dataclasses import dataclass

import numpy as np
from torch import Tensor
from torch.nn import functional

from loadgen.kv.arms.base import HeldOut, Scores, Settings
from loadgen.kv.arms.prefill import SINKS, PrefillEviction
from loadgen.kv.cache import Cache
from loadgen.kv.pages import Mask

THRESHOLDS = (0.85, 0.90, 0.95)
NEIGHBOURHOOD = 32
PROTECTED_NEWEST = 64


def repair(similarity: Scores, kept: Mask, threshold: float) -> int:
    """Swap orphans in for donors, in place, and count the swaps. Neighbours have a similarity of -1."""
    twins = similarity >= threshold
    closest, kept_twins = similarity[kept].max(0), twins[kept].sum(0)
    order = np.argsort(closest, kind="stable")
    orphans = order[~kept[order] & (closest[order] < threshold)]
    unprotected = (order >= SINKS) & (order < len(kept) - PROTECTED_NEWEST)
    donors = iter(order[kept[order] & (closest[order] >= threshold) & unprotected][::-1])

    def can_go(donor: int) -> bool:
        return bool(kept_twins[donor] and not (twins[donor] & ~kept & (kept_twins == 1)).any())

    swaps = 0
    for orphan in orphans:
        if kept_twins[orphan]:
            continue
        if (donor := next(filter(can_go, donors), None)) is None:
            break
        kept[orphan], kept[donor] = True, False
        kept_twins += twins[orphan]
        kept_twins -= twins[donor]
        swaps += 1
    return swaps


@dataclass(kw_only=True)
class TwinKV(PrefillEviction):
    threshold: float

    @classmethod
    def calibrate(cls, settings: Settings, held_out: HeldOut) -> Settings:
        options = [{**settings, "threshold": threshold} for threshold in THRESHOLDS]
        figures = held_out.try_out([(cls, option) for option in options])
        return options[int(np.argmin([figure["kl"] for figure in figures]))]

    def _choose(self, cache: Cache, queries: Tensor) -> Mask:
        kept = super()._choose(cache, queries)
        columns = np.arange(cache.length)
        neighbours = cache.store.index(np.abs(columns - columns[:, None]) <= NEIGHBOURHOOD)
        for layer in range(cache.model.layers):
            for head, keys in enumerate(functional.normalize(cache.layer_keys(layer).float(), dim=-1)):
                similarity = (keys @ keys.T).masked_fill_(neighbours, -1).cpu().numpy()
                self.counts["twin_swaps"] += repair(similarity, kept[layer, head], self.threshold)
        return kept
