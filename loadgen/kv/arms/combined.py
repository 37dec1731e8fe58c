"""Dynamic pages with lazy ranking. No paper describes this pair.

GrowPage's signal decides whether to grow. When it does not, InertiaKV's lazy scores choose the
page's worth of tokens to drop. There is no fixed budget, and eviction happens only when a page fills.
"""

from dataclasses import dataclass, field

from torch import Tensor

from loadgen.kv.arms.base import Scores
from loadgen.kv.arms.growpage import GrowPage
from loadgen.kv.arms.inertia import Ranking
from loadgen.kv.cache import Cache


@dataclass(kw_only=True)
class Combined(GrowPage):
    refresh_every: int
    quota: int = 0
    _ranking: Ranking = field(init=False)

    def __post_init__(self) -> None:
        self._ranking = Ranking(self.prompt_tokens + self.max_tokens, self.refresh_every, self.counts)

    def after_decode(self, cache: Cache, queries: Tensor) -> None:
        self._ranking.observe(cache, queries)
        super().after_decode(cache, queries)

    def _scores(self, cache: Cache, weights: Tensor) -> Scores:
        return self._ranking.scores(cache)
