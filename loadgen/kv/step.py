"""One batched step: matrix products over all tokens at once, attention over each sequence's pages."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from loadgen.kv.cache import Cache
from loadgen.kv.pages import Ints, Mask

OBSERVED_QUERIES = 32


@dataclass(frozen=True)
class Windows:
    """How far back each lane may look, and how many first tokens it sees besides."""

    sizes: Ints
    sinks: int

    def admit(self, positions: Ints, query: Ints | int, layer: int | slice = slice(None)) -> Mask:
        """`positions` is [..., heads, 1, columns] and `query` a position or a column of them."""
        return (positions > query - self.sizes[layer][..., None, None]) | (positions < self.sinks)


@dataclass(frozen=True)
class Span:
    """One sequence's part of a step: a chunk of its prompt, or one token."""

    cache: Cache
    tokens: list[int]
    windows: Windows | None = None


class _Reader:
    """Attention for one span, whose tokens are already appended to its cache."""

    def __init__(self, span: Span) -> None:
        self.cache, self.store, self.windows = span.cache, span.cache.store, span.windows
        self.count = len(span.tokens)
        self.query_positions = np.arange(self.cache.seen - self.count, self.cache.seen)
        lengths = self.cache.lengths
        self.lengths = lengths.max(-1).tolist()
        self.ragged = (lengths.min(-1) != lengths.max(-1)).tolist()
        blocks = int(self.store.pages_for(lengths).max())
        self.tables = self.store.index(self.cache.table[..., :blocks].copy()).flatten(1).unbind()
        self.paged_shape = (1, lengths.shape[1], -1, self.cache.model.width)

    def attend(self, layer: int, queries: Tensor) -> Tensor:
        length, pages = self.lengths[layer], self.tables[layer]
        keys = self.store.keys.index_select(0, pages).view(self.paged_shape).narrow(2, 0, length)
        values = self.store.values.index_select(0, pages).view(self.paged_shape).narrow(2, 0, length)
        if self.count == 1:
            # The heads of a group stand in for query positions, so that no key is repeated.
            mask = self._mask(layer)[None] if self.ragged[layer] else None
            grouped = queries.view(self.paged_shape)
            return scaled_dot_product_attention(grouped, keys, values, mask).reshape(queries.shape)
        grouped = self.cache.model.by_group(queries)
        mask = self._mask(layer)[:, None] if self.windows or length > self.count else None
        output = scaled_dot_product_attention(
            grouped, keys[0, :, None], values[0, :, None], mask, is_causal=mask is None, enable_gqa=True
        )
        return output.flatten(0, 1).transpose(0, 1)

    def _mask(self, layer: int) -> Tensor:
        positions = self.cache.positions[layer, :, None, : self.lengths[layer]]
        queries = self.query_positions[:, None]
        if self.windows:
            return self.store.index((positions <= queries) & self.windows.admit(positions, queries, layer))
        return self.store.index((positions if self.ragged[layer] else positions[:1]) <= queries)


def run_step(spans: list[Span], *, every_token: bool = False) -> tuple[Tensor, list[Tensor]]:
    """Each span's next-token logits, and its last queries before RoPE as [layers, tokens, heads, width]."""
    store, model = spans[0].cache.store, spans[0].cache.model
    counts = [len(span.tokens) for span in spans]
    slots = np.concatenate([span.cache.append(len(span.tokens)) for span in spans], -1)
    layer_slots = store.index(slots).transpose(1, 2).flatten(1)
    readers = [_Reader(span) for span in spans]
    rotation = model.rotation(np.concatenate([reader.query_positions for reader in readers]))
    ends = np.cumsum(counts)
    watched = [min(count, OBSERVED_QUERIES) for count in counts]
    rows = store.index(
        np.concatenate([np.arange(end - n, end) for end, n in zip(ends, watched, strict=True)])
    )
    observed = []

    def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        observed.append(queries.index_select(0, rows))
        store.key_slots.index_copy_(0, layer_slots[layer], rotation.apply(keys).flatten(0, 1))
        store.value_slots.index_copy_(0, layer_slots[layer], values.flatten(0, 1))
        parts = rotation.apply(queries).split_with_sizes(counts)
        return torch.cat([reader.attend(layer, part) for reader, part in zip(readers, parts, strict=True)])

    hidden = model.forward([token for span in spans for token in span.tokens], attend)
    logits = model.logits(hidden if every_token else hidden[store.index(ends - 1)])
    return logits, list(torch.stack(observed).split_with_sizes(watched, 1))


def next_chunk(remaining: int, chunk: int) -> int:
    """The odd part of a prompt goes first, so that its last chunk has a full set of queries to observe."""
    return remaining % chunk or chunk
