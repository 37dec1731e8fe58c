"""One batched step: matrix products over all tokens, and attention over all spans of one length."""

import warnings
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, scaled_dot_product_attention

from loadgen.kv.cache import EMPTY, Cache
from loadgen.kv.pages import Ints, Mask

OBSERVED_QUERIES = 32

with warnings.catch_warnings():
    # PyTorch says once that this layout is in beta, which a user can do nothing about.
    warnings.simplefilter("ignore")
    torch.zeros(1, 1).to_sparse_csr()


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


def _stacked(arrays: list[Ints], columns: int, padding: int) -> Ints:
    """Several [layers, heads, columns] as [layers, spans x heads, columns], cut or padded to one size."""
    layers, heads, _ = arrays[0].shape
    stacked = np.full((layers, len(arrays), heads, columns), padding)
    for number, array in enumerate(arrays):
        stacked[:, number, :, : array.shape[-1]] = array[..., :columns]
    return stacked.reshape(layers, -1, columns)


class _Reader:
    """Attention for spans of one length, whose tokens are already appended to their caches."""

    def __init__(self, spans: list[Span]) -> None:
        caches = [span.cache for span in spans]
        self.store, self.count = caches[0].store, len(spans[0].tokens)
        self.tokens = len(spans) * self.count
        lengths = np.concatenate([cache.lengths for cache in caches], 1)
        blocks = -(-int(lengths.max()) // self.store.block_size)
        columns = blocks * self.store.block_size
        tables = _stacked([cache.table for cache in caches], blocks, 0)
        self._pages = self.store.index(tables).flatten(1).unbind()
        self._lanes = lengths.shape[1]
        model = self.store.model
        # For one token, a group's heads stand in for query positions, so that its keys are read once.
        # In a chunk they stay heads, and share a mask.
        self._heads = 1 if self.count == 1 else model.query_heads // model.kv_heads
        self._query_places = np.arange(self.count)
        # A cache slides after every step, so windows hide something only within a chunk.
        self._windowed = self.count > 1 and any(span.windows for span in spans)
        if self._windowed:
            self._place_windows(spans, columns)
        alike = bool((lengths == lengths[:1]).all())
        # New tokens fill a lane's last columns, so each query sees the columns up to its own.
        self._own_columns = self.store.index(lengths[..., None] - self.count + self._query_places)[..., None]
        self._columns = torch.arange(columns, device=model.device)
        self._shared_mask = self._mask(0) if alike and not self._windowed else None
        if self._shared_mask is not None and lengths.min() == lengths.max():
            self._shared_mask = self._shared_mask[:1]

    def attend(self, layer: int, queries: Tensor) -> Tensor:
        _, heads, width = queries.shape
        shape = self._lanes, self._heads, -1, width
        keys, values = (
            pages.index_select(0, self._pages[layer]).view(self._lanes, 1, -1, width).expand(shape)
            for pages in (self.store.keys, self.store.values)
        )
        mask = self._mask(layer) if self._shared_mask is None else self._shared_mask
        by_span = queries.view(-1, self.count, heads, width).transpose(1, 2)
        output = scaled_dot_product_attention(by_span.reshape(shape), keys, values, mask)
        return output.reshape(by_span.shape).transpose(1, 2).reshape(queries.shape)

    def _place_windows(self, spans: list[Span], columns: int) -> None:
        oldest, positions = [], []
        for span in spans:
            windows = span.windows or Windows(np.full_like(span.cache.lengths, EMPTY), 0)
            queries = span.cache.seen - self.count + self._query_places
            oldest.append(queries - windows.sizes[..., None])
            # A sink counts as newer than any window's start.
            positions.append(np.where(span.cache.positions < windows.sinks, EMPTY, span.cache.positions))
        self._window_starts = self.store.index(_stacked(oldest, len(self._query_places), 0))[..., None]
        self._positions = self.store.index(_stacked(positions, columns, EMPTY))[:, :, None]

    def _mask(self, layer: int) -> Tensor:
        """What to add to the scores, [lanes, 1, queries, columns]."""
        hidden = self._columns > self._own_columns[layer]
        if self._windowed:
            hidden |= self._positions[layer] <= self._window_starts[layer]
        return torch.zeros_like(hidden, dtype=self.store.model.dtype).masked_fill_(hidden, -torch.inf)[
            :, None
        ]


class _InPlaceReader:
    """Attention for one token a span, read from the pages where they lie.

    Nothing is copied, and a lane costs its own length. `_Reader` pads each to the longest of the batch,
    which would hide what an arm saves by keeping some heads or requests short.
    """

    def __init__(self, spans: list[Span]) -> None:
        caches = [span.cache for span in spans]
        self.store, self.tokens = caches[0].store, len(spans)
        model, size, index = self.store.model, self.store.block_size, self.store.index
        group = model.query_heads // model.kv_heads
        # A row is one query head of one span.
        lengths = np.concatenate([cache.lengths for cache in caches], 1).repeat(group, 1)
        self._blocks = -(-int(lengths.max()) // size)
        tables = _stacked([cache.table for cache in caches], self._blocks, 0).repeat(group, 1)
        filled = np.minimum(lengths[..., None] - size * np.arange(self._blocks), size)
        held = filled > 0
        by_layer = held.sum((1, 2)).tolist()
        self._first_slots = index(size * tables[held])[:, None].split_with_sizes(by_layer)
        self._filled = index(filled[held]).split_with_sizes(by_layer)
        self._places = index(np.flatnonzero(held) % held[0].size).split_with_sizes(by_layer)
        self._row_starts = index(np.pad(size * held.sum(-1).cumsum(-1), ((0, 0), (1, 0)))).unbind()
        self._columns = torch.arange(size)
        self._mask_by_fill = torch.full((size + 1, size), -torch.inf).triu()

    def attend(self, layer: int, queries: Tensor) -> Tensor:
        store, starts, places = self.store, self._row_starts[layer], self._places[layer]
        rows, size = queries.flatten(0, 1), store.block_size
        slots = (self._first_slots[layer] + self._columns).flatten()
        mask = self._mask_by_fill.index_select(0, self._filled[layer]).flatten()
        shape = len(rows), len(store.key_slots)
        wanted = torch.sparse_csr_tensor(starts, slots, mask, shape, check_invariants=False)
        scores = torch.sparse.sampled_addmm(wanted, rows, store.key_slots.T, alpha=rows.shape[1] ** -0.5)
        padded = torch.full((len(rows) * self._blocks, size), -torch.inf)
        padded.index_copy_(0, places, scores.values().view(-1, size))
        weights = padded.view(len(rows), -1).softmax(-1).view(-1, size).index_select(0, places).flatten()
        output = embedding_bag(slots, store.value_slots, starts[:-1], mode="sum", per_sample_weights=weights)
        return output.view(queries.shape)


def _reader(spans: list[Span]) -> _Reader | _InPlaceReader:
    keys = spans[0].cache.store.keys
    in_place = len(spans[0].tokens) == 1 and keys.is_cpu and keys.dtype == torch.float32
    return _InPlaceReader(spans) if in_place else _Reader(spans)


def run_step(spans: list[Span], *, every_token: bool = False) -> tuple[Tensor, list[Tensor]]:
    """Each span's next-token logits, and its last queries before RoPE as [layers, tokens, heads, width].

    Neighbouring spans of one length attend in one call. The queries come to the host, in one copy.
    """
    store, model = spans[0].cache.store, spans[0].cache.model
    counts = [len(span.tokens) for span in spans]
    rotation = model.rotation(
        np.concatenate([span.cache.seen + np.arange(len(span.tokens)) for span in spans])
    )
    slots = np.concatenate([span.cache.append(len(span.tokens)) for span in spans], -1)
    layer_slots = store.index(slots).transpose(1, 2).flatten(1).unbind()
    readers = [_reader(list(alike)) for _, alike in groupby(spans, lambda span: len(span.tokens))]
    ends = np.cumsum(counts)
    watched = [min(count, OBSERVED_QUERIES) for count in counts]
    rows = store.index(
        np.concatenate([np.arange(end - n, end) for end, n in zip(ends, watched, strict=True)])
    )
    observed = []

    def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        observed.append(queries if len(rows) == len(queries) else queries.index_select(0, rows))
        store.key_slots.index_copy_(0, layer_slots[layer], rotation.apply(keys).flatten(0, 1))
        store.value_slots.index_copy_(0, layer_slots[layer], values.flatten(0, 1))
        parts = rotation.apply(queries).split_with_sizes([reader.tokens for reader in readers])
        outputs = [reader.attend(layer, part) for reader, part in zip(readers, parts, strict=True)]
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    hidden = model.forward([token for span in spans for token in span.tokens], attend)
    logits = model.logits(hidden if every_token else hidden[store.index(ends - 1)])
    return logits, list(torch.stack(observed).cpu().split_with_sizes(watched, 1))


def next_chunk(remaining: int, chunk: int) -> int:
    """The odd part of a prompt goes first, so that its last chunk has a full set of queries to observe."""
    return remaining % chunk or chunk
