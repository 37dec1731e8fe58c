"""Mooncake JSONL: a time, two lengths and block ids on each line."""

from typing import Any

import msgspec

from loadgen.traces.blocks import OPENING_BLOCKS, block_tokens, link
from loadgen.traces.fields import Clock, readable, refuse_repeats
from loadgen.traces.limits import Tokens
from loadgen.traces.reader import Reader
from loadgen.traces.request import TraceRequest

BLOCK_SIZE = 512


class _Row(msgspec.Struct, gc=False):
    timestamp: float | str
    input_length: Tokens
    output_length: Tokens
    hash_ids: list[int]
    # Our own additions. Another tool's fields of these names may hold anything.
    model: Any = None
    stop: Any = None


_ROW = msgspec.json.Decoder(_Row, strict=False)


class MooncakeReader(Reader):
    format = "mooncake"

    def __init__(self, block_size: int | None) -> None:
        super().__init__(block_size)
        self._clock = Clock()

    def read(self, text: str) -> list[TraceRequest]:
        row = _ROW.decode(readable(text))
        refuse_repeats(text, *_Row.__struct_fields__)
        model = row.model if isinstance(row.model, str) else ""
        request = TraceRequest(
            at=self._clock.timestamp(row.timestamp),
            input_tokens=row.input_length,
            output_tokens=row.output_length,
            tokens=block_tokens(row.input_length, len(row.hash_ids), self.block_size or BLOCK_SIZE),
            chain=link(row.hash_ids, model),
            opening=min(OPENING_BLOCKS, len(row.hash_ids)),
            model=model,
            stop=row.stop if row.stop in ("tool_use", "end_turn") else "",
        )
        return [request]
