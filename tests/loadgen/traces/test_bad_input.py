import gzip
import json
import lzma
import os
import re
import zipfile

import pytest

from gateway.errors import BadInput
from loadgen.traces import limits, read_trace, with_one_offs
from tests.loadgen.traces.samples import (
    AZURE,
    HEADER,
    MOONCAKE_ROWS,
    SAMPLES,
    block_row,
    chat,
    jsonl,
    read,
    recorded,
    session,
    tar,
    turn,
    view,
)

SAVED_AS = {
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "blank lines": lambda text: "\n \n" + text.replace("\n", "\n\n\t\n"),
    "no last newline": lambda text: text.rstrip(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
}


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("saved", SAVED_AS)
def test_however_it_was_saved(tmp_path, name, saved):
    assert view(read(tmp_path, SAVED_AS[saved](SAMPLES[name]))) == view(read(tmp_path, SAMPLES[name]))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("mooncake", jsonl(*reversed(MOONCAKE_ROWS))),
        ("mooncake", re.sub(r"\d+", r'"\g<0>"', SAMPLES["mooncake"])),
        ("mooncake", re.sub(r"\d+", r"\g<0>.0", SAMPLES["mooncake"])),
        ("mooncake", jsonl(*(row | {"stop": ["\n"], "meta": {"timestamp": 1}} for row in MOONCAKE_ROWS))),
        ("mooncake", json.dumps(MOONCAKE_ROWS, indent=2)),
        ("agent-sessions", json.dumps(json.loads(SAMPLES["agent-sessions"]), indent=2)),
        ("agent-sessions", re.sub(r"\d+", r'"\g<0>"', SAMPLES["agent-sessions"])),
        ("azure", AZURE.replace(",", ";").replace(".", ",")),
        ("azure", AZURE.replace(",", "\t")),
        ("azure", "Export of Tuesday,,\n" + AZURE + ",,\n"),
        ("azure", AZURE.replace("1200", '"1,200"').replace("90", "9.00E+01").replace("40", " 40.0 ")),
        (
            "azure",
            "Generated Tokens|note|timestamp|context_tokens\n"
            "5|a|2024/02/20 10:00:03|90\n40||2024-02-20T10:00:00.25|1200",
        ),
    ],
)
def test_however_it_was_written(tmp_path, name, text):
    assert view(read(tmp_path, text)) == view(read(tmp_path, SAMPLES[name]))


GOOD = jsonl(block_row(0, 10, [1]))


def nested_subagents(depth):
    return {"t": 0, "requests": [nested_subagents(depth - 1)]} if depth else turn(0, [1])


REFUSED = [
    ("", ":1: the file is empty"),
    ("[]", ":1: holds no request"),
    ("hello\n", ":1: not a known trace format"),
    (GOOD.encode("utf-16"), ":1: not UTF-8"),
    (GOOD.encode() + b'{"note": "\xe9"}\n', ":2: not UTF-8"),
    (GOOD + "\n" + GOOD[:20], ":3: the JSON is cut short"),
    (GOOD[:20] + "\n" + GOOD, ":1: "),
    (
        GOOD + jsonl(block_row(0, 40, [1, 2, 3])),
        ":2: 40 input tokens do not make 3 blocks of 512.*--block-size",
    ),
    (GOOD + jsonl(block_row(0, 5000, [])), ":2: 5,000 input tokens do not make 0 blocks"),
    (GOOD + jsonl(block_row(0, -1, [1])), ":2: .*input_length"),
    (GOOD + jsonl(block_row(0, 10.5, [1])), ":2: .*input_length"),
    (GOOD + jsonl(block_row(0, 10**12, [1])), ":2: .*input_length"),
    (GOOD + jsonl(block_row("nan", 10, [1])), ":2: `timestamp` is 'nan'"),
    (GOOD + jsonl(block_row(-1, 10, [1])), ":2: `timestamp` is -1"),
    (GOOD + jsonl(block_row(1.7e9, 10, [1])), ":2: this row has a Unix time in seconds"),
    (GOOD + jsonl(block_row(1.7e12, 10, [1])), ":2: over 366 days later than .*:1"),
    (GOOD + GOOD.replace("{", '{"timestamp": 9, '), ":2: `timestamp` is given twice"),
    (GOOD + '{"timestamp": 1}\n', ":2: .*input_length"),
    (GOOD + '{"x": ' + "[" * 100_000 + "\n", ":2: nested too deeply"),
    (f"[\n{GOOD},\n{{}}\n]", ":4: .*missing"),
    ('{\n"requests": [\n{"t": nope}\n]\n}', ":3: JSON is malformed"),
    (session(turn(0, [1]), {"t": 1}), r":1: a request needs .*requests\[1\]"),
    (session(turn(0, [1]) | {"in": 999}), r":1: 999 input tokens .*requests\[0\]"),
    (session(nested_subagents(40)), ":1: subagents are nested more than 32 deep"),
    (AZURE + "01/02/2024 10:00:04,1,1\n", ":4: the time '01/02/2024 10:00:04'"),
    (AZURE + "2024-02-20 10:00:04Z,1,1\n", ":4: this row has a date with a time zone"),
    (AZURE + "2024-02-20 10:00:04,1.200,1\n", ":4: ContextTokens is '1.200'"),
    (AZURE + "2024-02-20 10:00:04,1,200,1\n", ":4: the header has 3 columns, but this row has 4"),
    ("TIMESTAMP,ContextTokens\n", ":1: the header needs one column named GeneratedTokens"),
    (jsonl(chat("s"), {"timestamp": 1, "body": chat("s")}), ":2: this row has a time in milliseconds"),
    (jsonl(chat("s"), {"model": "m"}), ":2: a request body must be an object"),
    (jsonl(chat("s"), {"messages": 3}), ":2: The request body has the wrong shape"),
    (jsonl({"url": "/v1/files", "body": chat("s")}), ":1: `url` is '/v1/files'"),
    (jsonl(HEADER | {"version": 2}), ":1: the recording has version 2"),
    (jsonl(HEADER), ":1: holds no request"),
    (jsonl(recorded(0, [1])), ":1: the recording has lost its header"),
    (jsonl(HEADER, recorded(0, [1], opening=2)), ":2: `opening` is 2"),
    (jsonl(HEADER, recorded(0, [1], markers=[2])), ":2: `markers`"),
    (jsonl(HEADER, recorded(0, [1], duration="nan")), ":2: `duration` is nan"),
    (gzip.compress(GOOD.encode())[:-9], ": damaged or cut short"),
    (tar({"a.json": session(), "b.json": session()}, "w")[:1100], ": damaged or cut short"),
    (tar({"a.json": session(turn(0, [1])), "b.json": "{}"}), "/b.json:1: not a known trace format"),
    (
        tar({"a.jsonl": GOOD, "b.jsonl": GOOD}),
        "/a.jsonl:1: only agent sessions can be read from several files",
    ),
    (tar({"notes.txt": GOOD}), ": holds no .json"),
    (GOOD + "\n" * 200_000, r":\d+: more than 100,000 blank lines"),
]


@pytest.mark.parametrize(("content", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_the_error_names_the_file_the_line_and_the_cause(tmp_path, content, message):
    with pytest.raises(BadInput, match=f"^{re.escape(str(tmp_path))}/trace{message}"):
        read(tmp_path, content)


def test_a_missing_file(tmp_path):
    with pytest.raises(BadInput, match="absent: No such file"):
        read_trace(tmp_path / "absent")


def test_a_zip_member_with_no_name(tmp_path):
    with zipfile.ZipFile(tmp_path / "odd.zip", "w") as archive:
        archive.writestr(zipfile.ZipInfo(""), GOOD)
    with pytest.raises(BadInput, match="holds no"):
        read_trace(tmp_path / "odd.zip")


def test_a_pipe():
    reader, writer = os.pipe()
    os.write(writer, gzip.compress(GOOD.encode()))
    os.close(writer)
    assert len(read_trace(f"/dev/fd/{reader}").requests) == 1
    os.close(reader)


@pytest.mark.parametrize(
    "options", [{"block_size": 0}, {"block_size": 16}, {"session_spacing": float("nan")}]
)
def test_bad_options(tmp_path, options):
    with pytest.raises(BadInput, match=r"--block-size|--session-spacing"):
        read(tmp_path, SAMPLES["agent-sessions"], **options)


@pytest.mark.parametrize("count", [-1, 10**9])
def test_a_bad_count_of_one_offs(tmp_path, count):
    with pytest.raises(BadInput, match="--one-offs"):
        with_one_offs(read(tmp_path, GOOD), count, 0)


def test_a_gzip_bomb(tmp_path):
    with pytest.raises(BadInput, match="inflates to more than 500 times"):
        read(tmp_path, gzip.compress(b" " * (16 << 20)) * 64)


def test_compressed_members_of_an_archive_share_one_allowance(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ALWAYS_INFLATED_BYTES", 10 << 20)
    member = gzip.compress(session(turn(0, [1])).encode() + b" " * (4 << 20))
    with zipfile.ZipFile(tmp_path / "bomb.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for number in range(5):
            archive.writestr(f"{number}.json.gz", member)
    with pytest.raises(BadInput, match="inflates"):
        read_trace(tmp_path / "bomb.zip")


@pytest.mark.parametrize(
    ("limit", "content", "message"),
    [
        ("MAX_TRACE_BYTES", GOOD, "larger than"),
        ("MAX_RECORD_CHARACTERS", GOOD, ":1: the line is longer"),
        ("MAX_REQUESTS", GOOD * 3, ":3: the trace has more than 2 requests"),
        ("MAX_FILES", tar(dict.fromkeys("abc", "")), "more than 2 files"),
    ],
    ids=range(4),
)
def test_each_limit_is_enforced(tmp_path, monkeypatch, limit, content, message):
    monkeypatch.setattr(limits, limit, 2)
    with pytest.raises(BadInput, match=message):
        read(tmp_path, content)
