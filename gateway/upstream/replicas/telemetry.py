"""Reads an engine's health and metrics. Routing works without them, so what cannot be read is left out."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Annotated, cast

import aiohttp
import msgspec
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from gateway.config import Kind
from gateway.upstream._egress import DIRECT, Egress
from gateway.upstream._send import send
from gateway.upstream.profiles import PROFILES
from policies.routing.replica import Telemetry

MAX_REPLY_BYTES = 8 << 20
_MAX_SAMPLES = 1_000
_LARGEST_VALUE = 1e15
_DEFAULT_SLOTS = 4
"""Without `--parallel`, llama.cpp's four slots share one context and each reports all of it.

Nothing that it serves tells that from four contexts. Hits enlarge a cache that was taken for too small."""
_TIMEOUT = aiohttp.ClientTimeout(total=5)

# An engine's page is mostly histograms, which would cost milliseconds to parse.
_WANTED = re.compile(
    rb"\n((?:(?:vllm|sglang|llamacpp):(?:"
    rb"num_requests_running|num_requests_waiting|num_running_reqs|num_queue_reqs|requests_processing"
    rb"|requests_deferred|cache_config_info|max_total_num_tokens|hicache_host_total_tokens"
    rb"|prompt_tokens_total|generation_tokens_total|n_decode_total"
    rb")|process_start_time_seconds)[ {][^\n]{1,8192})(?![^\n])"
)


class _Samples:
    def __init__(self, page: bytes) -> None:
        self._by_name: dict[str, list[Sample]] = {}
        for line in _WANTED.findall(b"\n" + page)[:_MAX_SAMPLES]:
            try:
                (family,) = text_string_to_metric_families(line.decode())
                (sample,) = family.samples
            except (ValueError, IndexError):
                continue
            if 0 <= sample.value < _LARGEST_VALUE:
                self._by_name.setdefault(sample.name, []).append(sample)

    def total(self, *names: str) -> int | None:
        samples = [sample for name in names for sample in self._by_name.get(name, [])]
        # SGLang gives a series for each priority, and their sum under an empty one.
        summed = {sample.name for sample in samples if sample.labels.get("priority") == ""}
        values = [each.value for each in samples if not (each.name in summed and each.labels.get("priority"))]
        return math.ceil(sum(values)) if values else None

    def largest(self, name: str) -> int | None:
        """For a size that every tensor-parallel rank repeats."""
        return max((int(sample.value) for sample in self._by_name.get(name, [])), default=None)

    def has_several(self, name: str, label: str) -> bool:
        return len({sample.labels.get(label) for sample in self._by_name.get(name, [])}) > 1

    def label(self, name: str, label: str) -> int:
        text = next((sample.labels.get(label, "") for sample in self._by_name.get(name, [])), "")
        return int(text) if re.fullmatch(r"[0-9]{1,12}", text) else 0


def _vllm(samples: _Samples) -> Telemetry:
    def setting(name: str) -> int:
        return samples.label("vllm:cache_config_info", name)

    return Telemetry(
        requests=samples.total("vllm:num_requests_running", "vllm:num_requests_waiting"),
        cache_tokens=setting("kv_cache_size_tokens")
        or setting("num_gpu_blocks") * setting("block_size")
        or None,
        block_tokens=setting("block_size") or None,
        started=samples.largest("process_start_time_seconds"),
        prompt_tokens=samples.total("vllm:prompt_tokens_total"),
        decoded=samples.total("vllm:generation_tokens_total"),
        has_several_engines=samples.has_several("vllm:num_requests_running", "engine"),
    )


def _sglang(samples: _Samples) -> Telemetry:
    return Telemetry(
        requests=samples.total("sglang:num_running_reqs", "sglang:num_queue_reqs"),
        cache_tokens=samples.largest("sglang:max_total_num_tokens") or None,
        host_tokens=samples.largest("sglang:hicache_host_total_tokens") or None,
        prompt_tokens=samples.total("sglang:prompt_tokens_total"),
        decoded=samples.total("sglang:generation_tokens_total"),
        has_several_engines=samples.has_several("sglang:max_total_num_tokens", "dp_rank"),
    )


def _llamacpp(samples: _Samples) -> Telemetry:
    return Telemetry(
        requests=samples.total("llamacpp:requests_processing", "llamacpp:requests_deferred"),
        prompt_tokens=samples.total("llamacpp:prompt_tokens_total"),
        decoded=samples.total("llamacpp:n_decode_total"),
    )


ENGINES: dict[str, Callable[[_Samples], Telemetry]] = {
    "vllm": _vllm,
    "sglang": _sglang,
    "llamacpp": _llamacpp,
}


def parse_metrics(kind: str, page: bytes) -> Telemetry:
    return ENGINES[kind](_Samples(page))


class _SlotSettings(msgspec.Struct):
    n_ctx: Annotated[int, msgspec.Meta(gt=0, le=10**8)]


class _Props(msgspec.Struct):
    total_slots: Annotated[int, msgspec.Meta(gt=0, le=10**4)]
    default_generation_settings: _SlotSettings


class Prober:
    """Asks one kind of engine how it is."""

    def __init__(
        self, kind: str, session: aiohttp.ClientSession, headers: Mapping[str, str], egress: Egress = DIRECT
    ) -> None:
        self._kind = kind
        self._session = session
        self._headers = headers
        self._egress = egress

    async def status(self, url: str) -> int:
        """The status of `/health`. Raises what aiohttp raises."""
        async with await self._get(url, "/health") as reply:
            await _read(reply)
            return reply.status

    async def telemetry(self, url: str) -> Telemetry:
        reading = parse_metrics(self._kind, await self._page(url, "/metrics"))
        if self._kind != "llamacpp":
            return reading
        try:
            props = msgspec.json.decode(await self._page(url, "/props"), type=_Props)
        except (msgspec.DecodeError, RecursionError):
            return reading
        slots, slot = props.total_slots, props.default_generation_settings.n_ctx
        if slots == _DEFAULT_SLOTS:
            slot = max(1, slot // slots)
        return msgspec.structs.replace(reading, cache_tokens=slots * slot, slot_tokens=slot)

    async def _page(self, url: str, path: str) -> bytes:
        try:
            async with await self._get(url, path) as reply:
                return await _read(reply) if reply.status == 200 else b""
        except (aiohttp.ClientError, TimeoutError):
            return b""

    async def _get(self, url: str, path: str) -> aiohttp.ClientResponse:
        profile = PROFILES[cast(Kind, self._kind)]
        # The session may be one that leaves bodies compressed.
        plain = {"Accept-Encoding": "identity"}
        return await send(
            self._session,
            profile,
            url,
            path,
            headers=plain,
            credential=self._headers,
            timeout=_TIMEOUT,
            egress=self._egress,
        )


async def _read(reply: aiohttp.ClientResponse) -> bytes:
    page = bytearray()
    async for chunk in reply.content.iter_any():
        page += chunk
        if len(page) > MAX_REPLY_BYTES:
            return b""
    return bytes(page)
