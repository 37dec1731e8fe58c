"""What one replica probably has cached, corrected by the cached-token counts in its replies."""

from bisect import bisect_left
from collections.abc import Sequence

from policies.routing.stack import LinkRun, PrefixStack, Span

ASSUMED_TOKENS = 32_768
_MIN_TRUSTED_TOKENS = 2_048
_MIN_HORIZON_TOKENS = 2_000_000
_ESTIMATE_ERROR = 0.3
_MISSES_OF_NO_CACHE = 8


class CacheModel:
    def __init__(self) -> None:
        self.stack = PrefixStack(_MIN_HORIZON_TOKENS)
        self.capacity = ASSUMED_TOKENS
        """The best guess. Traffic that goes unheard makes a cache seem smaller than it is."""
        self.host_tokens = 0
        self.block_tokens = 32
        """Hits are rounded down to this."""
        self._told: int | None = None
        self._proven = 0
        """The deepest hit seen."""
        self._largest_prompt = 0
        self._lost_before = 0
        """The stamp under which all is gone: an LRU cache that lost an entry has lost all older ones."""
        self._misses_in_a_row = 0

    def describe(self, tokens: int | None, slot_tokens: int = 0, host_tokens: int = 0) -> None:
        """Takes the sizes that configuration or telemetry gives. Repeating them keeps what was learned."""
        if tokens != self._told:
            self._told = tokens
            self.capacity = tokens or ASSUMED_TOKENS
            self._proven = min(self._proven, self.capacity)
        self.host_tokens = host_tokens
        self.stack.use_slots(slot_tokens)
        self._set_horizon()

    @property
    def size(self) -> int:
        """The whole cache, whoever fills it."""
        return max(self._told or 0, self.capacity)

    @property
    def trusted(self) -> int:
        """The depth to which no refill is needed. Checking beyond it is cheap if it hits, and teaches."""
        if self._told:
            return self.capacity
        return min(self.capacity, max(2 * self._proven, _MIN_TRUSTED_TOKENS))

    @property
    def caches_nothing(self) -> bool:
        return self._misses_in_a_row >= _MISSES_OF_NO_CACHE

    def held(self, spans: Sequence[Span], capacity: int, scale: float = 1.0) -> int:
        """The leading tokens of a prompt that a cache of this size would hold."""
        tokens = 0
        for start, stop, depth, _, stamp, _ in spans:
            if depth >= capacity or stamp < self._lost_before:
                break
            tokens = stop if self.stack.slot_tokens else min(stop, start + int((capacity - depth) / scale))
            if tokens < stop:
                break
        return tokens

    def use_part(
        self, chain: Sequence[int], tokens: Sequence[int], spans: list[Span], stop: int, scale: float = 1.0
    ) -> tuple[LinkRun, list[Span]]:
        """A prompt is sent only as far as token `stop`. Returns that part, and its share of `spans`."""
        links = bisect_left(tokens, stop) + 1
        run = self.stack.use(chain[:links], tokens[:links], stop, scale)
        if stop < tokens[links - 1]:
            run.held = stop
        return run, [span._replace(stop=min(span.stop, stop)) for span in spans if span.start < stop]

    def learn(self, spans: Sequence[Span], read: int | None, prompt: int, scale: float, tiered: bool) -> None:
        """Compares a reply's real token counts with the spans that matched when its request set out."""
        self._largest_prompt = max(self._largest_prompt, prompt)
        self._proven = max(self._proven, min(prompt, self.capacity))
        for span in spans:
            start, stop = span.start * scale, span.stop * scale
            slack = max(self.block_tokens, stop * _ESTIMATE_ERROR)
            if not span.sure:
                return
            if read is None:
                # With no counts there is nothing to check, so the assumed size comes to be trusted.
                self._proven = max(self._proven, min(self._reach(span, stop - start), self.capacity))
            elif read < stop - slack:
                kept = read - start if read > start + slack else 0
                self._missed(span, kept)
                return
            elif read > start + (slack if start else self.block_tokens):
                self._hit(span, min(read, stop) - start, tiered)

    def _reach(self, span: Span, tokens: float) -> int:
        return span.depth + (self.stack.slot_tokens or int(tokens))

    def _hit(self, span: Span, tokens: float, tiered: bool) -> None:
        self._misses_in_a_row = 0
        self._lost_before = min(self._lost_before, span.stamp)
        reach = self._reach(span, tokens)
        # Slots are only a floor, since displaced prompts may be kept in host memory.
        if self._told and not self.stack.slot_tokens:
            reach = min(reach, self._told)
        elif tiered:
            reach = min(reach, self.capacity)  # The counts do not say which tier served it.
        self._proven = max(self._proven, reach)
        if reach > self.capacity:
            self.capacity = reach
            self._set_horizon()

    def _missed(self, span: Span, kept: float) -> None:
        self._lost_before = max(self._lost_before, span.stamp + 1)
        bound = span.depth + (0 if self.stack.slot_tokens else int(kept))
        if bound >= self._proven:
            floor = max(self.stack.slot_tokens or self._largest_prompt, (self._told or 0) // 4)
            self.capacity = min(self.capacity, max(bound, floor))
        else:
            # It has held more than this, so it was probably flushed. If that keeps happening, it shrank.
            self._proven //= 2
            self._misses_in_a_row += not kept

    def _set_horizon(self) -> None:
        self.stack.horizon = max(_MIN_HORIZON_TOKENS, 4 * self.size, self.host_tokens)
