import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.fleet.steps import shorten
from gateway.fleet.telemetry import ENGINES, parse_metrics
from policies.fleet.replica import Telemetry

VLLM = b"""# TYPE vllm:num_requests_running gauge
vllm:num_requests_running{engine="0",model_name="a} b"} 2.0
vllm:num_requests_waiting{engine="0"} 3.0
vllm:num_requests_waiting_by_reason{reason="capacity"} 3.0
vllm:cache_config_info{block_size="16",kv_cache_size_tokens="None",num_gpu_blocks="100"} 1.0
process_start_time_seconds 1.79820681834e+09
"""
SGLANG = b"""sglang:num_queue_reqs{tp_rank="0"} 1.0
sglang:max_total_num_tokens{tp_rank="0"} 4096.0
sglang:max_total_num_tokens{tp_rank="1"} 4096.0
sglang:hicache_host_total_tokens{tp_rank="0"} 16384.0"""
LLAMACPP = (
    b"llamacpp:requests_processing 1\r\nllamacpp:requests_deferred 2\r\nllamacpp:prompt_tokens_total 565\r\n"
)


def test_each_engine_is_read():
    assert parse_metrics("vllm", VLLM) == Telemetry(5, 1600, block_tokens=16, started=1798206818)
    assert parse_metrics("sglang", SGLANG) == Telemetry(1, 4096, host_tokens=16384)
    assert parse_metrics("llamacpp", LLAMACPP) == Telemetry(3, prompt_tokens=565)


@pytest.mark.parametrize("value", [b"NaN", b"+Inf", b"-3", b"1e300", b"many", b"", b"\xff", b"9" * 5000])
def test_nonsense_counts_as_silence_and_spoils_no_other_line(value):
    page = b"sglang:num_queue_reqs %s\nsglang:max_total_num_tokens 64\n" % value
    assert parse_metrics("sglang", page) == Telemetry(cache_tokens=64)


@settings(derandomize=True, deadline=None)
@given(
    st.sampled_from([VLLM, SGLANG, LLAMACPP]), st.integers(0, 300), st.integers(0, 9), st.binary(max_size=6)
)
def test_a_damaged_page_never_raises(page, at, removed, inserted):
    for kind in ENGINES:
        reading = parse_metrics(kind, page[:at] + inserted + page[at + removed :])
        assert (reading.requests or 0) >= 0
        assert reading.cache_tokens is None or reading.cache_tokens > 0


@pytest.mark.parametrize(
    "body",
    [
        '{"messages":[{"role":"system","content":"whole"},{"role":"user","content":%s}],"z":1}',
        '{"messages":[{"role":"user","content":[{"type":"text","text":"whole"},{"text":%s}]}]}',
        '{"system":[{"type":"text","text":%s}],"messages":[]}',
        '{"instructions":"whole","input":%s}',
        '{"prompt":%s}',
    ],
)
def test_a_step_shortens_only_the_last_text(body):
    whole, half = json.dumps('雪 "ab\ud800 six'), json.dumps('雪 "ab')
    assert shorten((body % whole).encode(), 0.5) == (body % half).encode()


def test_a_prompt_that_does_not_end_in_text_stays_whole():
    body = b'{"messages":[{"role":"user","content":[{"type":"image_url","image_url":{"url":"data:abcd"}}]}]}'
    assert shorten(body, 0.5) == body


def test_a_text_that_cannot_be_decoded_stays_whole():
    body = b'{"messages":[{"role":"user","content":"ab\xffcd"}]}'
    assert shorten(body, 0.5) == body


def test_sglang_priorities_are_not_added_to_their_own_total():
    running = {"": 10, "0": 7, "-1": 3}
    page = "".join(
        f'sglang:num_running_reqs{{priority="{name}"}} {count}\n' for name, count in running.items()
    )
    assert parse_metrics("sglang", page.encode()).requests == 10


@pytest.mark.parametrize(
    ("kind", "line", "has_several"),
    [
        ("vllm", 'vllm:num_requests_running{engine="%d"} 0\n', True),
        ("sglang", 'sglang:max_total_num_tokens{dp_rank="%d",tp_rank="0"} 64\n', True),
        ("sglang", 'sglang:max_total_num_tokens{dp_rank="0",tp_rank="%d"} 64\n', False),
    ],
)
def test_data_parallel_engines_are_told_from_the_ranks_of_one(kind, line, has_several):
    assert parse_metrics(kind, (line % 0 + line % 1).encode()).has_several_engines == has_several
