"""What a provider would report for a prompt, by the terms and markers that it was sent with."""

from collections.abc import Sequence

from loadgen.provider.cache import BlockCache, MarkerCache, looking_back
from policies.events import CacheTerms, Request, Usage

LOOK_BACK = 20
"""Links before a marker in which the provider still finds an earlier entry."""


class ProviderCache:
    """`minimums` applies each model's least cacheable length. Block traces are billed with none."""

    def __init__(self, *, minimums: bool) -> None:
        self._minimums = minimums
        self._blocks = BlockCache()
        self._marked = MarkerCache()

    def peek(self, request: Request, now: float) -> int:
        """The tokens that a request would read."""
        if request.markers is None:
            links = self._blocks.peek(request.chain, now)
        else:
            links = self._marked.find(request.chain, now, looking_back(request.markers, LOOK_BACK))
        read = request.tokens[links - 1] if links else 0
        return 0 if self._minimums and read < request.lane.terms.min_tokens else read

    def use(
        self,
        terms: CacheTerms,
        chain: Sequence[int],
        tokens: Sequence[int],
        markers: Sequence[int] | None,
        input_tokens: int,
        now: float,
    ) -> Usage:
        least = terms.min_tokens if self._minimums else 0
        if markers is None:
            stored = input_tokens if input_tokens >= least else 0
            links = self._blocks.use(chain, now, terms.ttl) if stored else 0
        else:
            markers = [marker for marker in markers if tokens[marker - 1] >= least]
            stored = tokens[markers[-1] - 1] if markers else 0
            links = self._marked.use(chain, now, markers, terms.ttl, LOOK_BACK)
        read = tokens[links - 1] if links and tokens[links - 1] >= least else 0
        return Usage(input_tokens, read_tokens=read, write_tokens=max(0, stored - read))
