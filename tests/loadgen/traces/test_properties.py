"""Set TRACE_FUZZ_EXAMPLES for a long run."""

import gzip
import io
import json
import os
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.errors import BadInput
from tests.loadgen.traces.samples import SAMPLES, assert_well_formed, block_row, jsonl, read, tar, view

EXAMPLES = int(os.environ.get("TRACE_FUZZ_EXAMPLES", "150"))
seeded = settings(max_examples=EXAMPLES, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("properties")


def zipped(method):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr(zipfile.ZipInfo("a.json"), SAMPLES["agent-sessions"], method)
    return packed.getvalue()


FILES = [
    *(text.encode() for text in SAMPLES.values()),
    gzip.compress(SAMPLES["mooncake"].encode(), mtime=0),
    *(tar({"a.json": SAMPLES["agent-sessions"]}, mode)[:2048] for mode in ("w", "w:xz", "w:bz2")),
    *(zipped(method) for method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA)),
]
PIECES = st.sampled_from(
    [b'"', b"\n", b",", b"[", b"{", b"}", b"-", b"\\ud800", b"1e999", b"9" * 30, b"null"]
)
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | st.sampled_from(["nan", "1:", "-0"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)
PROMPTS = st.lists(
    st.tuples(st.integers(0, 2), st.lists(st.integers(0, 2), max_size=5)), min_size=1, max_size=8
)


def assert_read_or_refused(folder, content):
    try:
        assert_well_formed(read(folder, content))
    except BadInput as error:
        assert str(error).startswith(str(folder / "trace"))


@seeded
@given(st.sampled_from(FILES), st.data())
def test_damaged_bytes_are_read_or_refused(folder, content, data):
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(0, len(content)))
        piece = data.draw(PIECES | st.binary(max_size=3))
        content = content[:at] + piece + content[at + data.draw(st.sampled_from([0, len(piece), 9, 9999])) :]
    assert_read_or_refused(folder, content)


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@seeded
@given(st.sampled_from([text for name, text in SAMPLES.items() if name != "azure"]), VALUES, st.data())
def test_any_value_in_any_field_is_read_or_refused(folder, text, value, data):
    rows = [json.loads(line) for line in text.splitlines()]
    choices = list(places(rows))
    parent, key = choices[data.draw(st.integers(0, len(choices) - 1))]
    parent[key] = value
    assert_read_or_refused(folder, jsonl(*rows))


@seeded
@given(PROMPTS, st.data())
def test_the_order_of_rows_changes_nothing(folder, prompts, data):
    rows = [block_row(at, 512 * len(ids) + 3, ids) for at, ids in prompts]
    shuffled = data.draw(st.permutations(rows))
    assert view(read(folder, jsonl(*shuffled))) == view(read(folder, jsonl(*rows)))


@seeded
@given(PROMPTS)
def test_links_are_equal_exactly_when_prefixes_are(folder, prompts):
    prompts = [[first, *ids] for first, ids in prompts]
    trace = read(folder, jsonl(*(block_row(at, 512 * len(ids), ids) for at, ids in enumerate(prompts))))
    pairs = {
        (link, tuple(ids[: depth + 1]))
        for request, ids in zip(trace.requests, prompts, strict=True)
        for depth, link in enumerate(request.chain)
    }
    assert len(pairs) == len({link for link, _ in pairs}) == len({prefix for _, prefix in pairs})
