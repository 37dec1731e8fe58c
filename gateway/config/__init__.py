"""The configuration: its schema, here, and the reading of its file."""

import functools
import re
from collections.abc import Mapping
from typing import Annotated, Literal

from msgspec import Meta, Struct

from policies import warming
from policies.cache._markers import Mode
from policies.routing.settings import PoolSettings

VERSION = 1
MEBIBYTE = 1 << 20

Count = Annotated[int, Meta(gt=0, le=10**12)]
Whole = Annotated[int, Meta(ge=0, le=10**12)]
Positive = Annotated[float, Meta(gt=0, le=1e9)]
Price = Annotated[float, Meta(ge=0, le=1e6)]
Dollars = Annotated[float, Meta(ge=0, le=1e9)]
Share = Annotated[float, Meta(ge=0, le=1)]
Name = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}\Z")]
KeyHash = Annotated[str, Meta(pattern=r"^sha256:[0-9a-f]{64}\Z")]
KeyName = Annotated[str, Meta(min_length=1, max_length=128)]
ModelName = Annotated[str, Meta(min_length=1, max_length=256)]

Kind = Literal[
    "openai", "azure", "anthropic", "deepseek", "gemini", "bedrock", "vertex", "foundry", "openrouter",
    "vllm", "sglang", "llamacpp",
]  # fmt: skip
CLOUD_KINDS = ("bedrock", "vertex", "foundry")
ApiName = Literal["chat", "completions", "embeddings", "responses", "messages"]
RouteName = Literal["files", "batches", "conversations", "images", "audio", "moderations"]
PolicyName = warming.PolicyName
MarkerMode = Mode
Priority = Literal["high", "normal", "low"]


_VERSION_IN_A_PATH = re.compile(r"://[^/]*/(?:.*/)?v\d+(?:(?:alpha|beta)\d*)?(?:/|\Z)")


@functools.lru_cache(1024)
def holds_a_version(url: str) -> bool:
    return _VERSION_IN_A_PATH.search(url) is not None


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    """A misspelt key is an error, never a silently ignored limit."""


class Model(Section, frozen=True):
    """Figures for the models that match a pattern. Whatever is left out comes from the profile."""

    match: str
    like: str | None = None
    """The real model behind a deployment name or an alias."""
    family: Name | None = None
    """Models of one family share their limits."""
    rpm: Count | None = None
    tpm: Count | None = None
    output_tpm: Count | None = None
    cache_ttl: Positive | None = None
    min_tokens: Whole | None = None
    read_price: Price | None = None
    write_price: Price | None = None
    long_ttl: Positive | None = None
    long_write_price: Price | None = None
    output_price: Price | None = None
    usd_per_million_tokens: Price | None = None
    reads_use_quota: bool | None = None
    breakpoints: bool | None = None
    """OpenAI's newer caching: entries exist only at breakpoints, and Responses has `prewarm`."""
    warm: bool | None = None
    output_weight: Price | None = None
    """What an output token counts for against `tpm`, where `max_tokens` is held until the reply ends."""


class Pool(PoolSettings, frozen=True, kw_only=True):
    """How an upstream's replicas are used."""

    follow_dns: bool = False
    """Make a replica of every address that an `http` URL's name resolves to."""
    probe_seconds: Annotated[float, Meta(ge=0.01, le=3600)] = 1.0


class Key(Section, frozen=True):
    """One of an upstream's keys or accounts. Whatever is left out is the upstream's."""

    name: Name
    api_key_env: str | None = None
    api_key_file: Annotated[str, Meta(min_length=1)] | None = None
    aws_profile: str | None = None
    urls: Annotated[tuple[str, ...], Meta(min_length=1)] | None = None
    rpm: Count | None = None
    tpm: Count | None = None
    output_tpm: Count | None = None


class Upstream(Section, frozen=True):
    urls: Annotated[tuple[str, ...], Meta(min_length=1)]
    name: Name = "default"
    kind: Kind = "openai"
    api_key_env: str | None = None
    account: Name | None = None
    """Tells apart the budgets of two upstreams at one address."""
    models: tuple[str, ...] = ("*",)
    apis: tuple[ApiName, ...] | None = None
    rpm: Count | None = None
    tpm: Count | None = None
    output_tpm: Count | None = None
    limiter: Literal["window", "bucket"] | None = None
    counts_output: bool = True
    """False where real output is known not to count against `tpm`."""
    pace_requests: bool | None = None
    """Spread the RPM limit over each second, for providers that check it that finely."""
    cache_ttl: Positive | None = None
    attempts: Annotated[int, Meta(ge=1, le=10)] = 3
    fallback: tuple[Name, ...] = ()
    strip_fields: tuple[str, ...] = ()
    engine_priority: Literal["off", "native", "reversed"] = "off"
    allow_media_urls: bool = False
    keep_warm: tuple[str, ...] = ()
    """Files that each hold a chat request to keep cached on an engine from the start."""
    model: tuple[Model, ...] = ()
    pool: Pool = Pool()
    aliases: dict[ModelName, ModelName] = {}
    """From a name that clients use to this upstream's own. It serves these whatever `models` says."""
    translate: bool = False
    """Serve Chat requests by translating them to Messages."""
    default_max_tokens: Count | None = None
    """The cap for a translated request that sets none."""

    def name_for(self, model: str) -> str:
        """What this upstream is asked for when a client asks for `model`."""
        return self.aliases.get(model, model)

    routes: tuple[RouteName, ...] = ()
    """More routes to relay, with no budget."""
    spill_seconds: Annotated[float, Meta(ge=0, le=86_400)] | None = None
    """How long a request waits for room here before it may go to an idle fallback."""
    proxy: str | None = None
    """A URL, `env` or `none`."""
    pass_headers: tuple[str, ...] = ()
    reply_headers: tuple[str, ...] = ()
    set_headers: dict[str, str] = {}
    header_envs: dict[str, str] = {}
    """As `set_headers`, with the names of variables in place of values."""
    markers: MarkerMode | None = None
    """If not set: `keep`, but `add` for translated requests."""
    api_key_file: Annotated[str, Meta(min_length=1)] | None = None
    """It is read again at each reload."""
    aws_profile: str | None = None
    keys: Annotated[tuple[Key, ...], Meta(max_length=100)] = ()
    wait_tokens_a_second: Positive = 2000
    """The uncached tokens that cost as much as a second's wait, for moving to another of the `keys`."""

    def __hash__(self) -> int:
        return hash((self.name, self.urls))

    @property
    def holds_a_key(self) -> bool:
        """Otherwise clients bring their own."""
        return bool(self.api_key_env or self.api_key_file or self.keys) or self.kind in CLOUD_KINDS

    @property
    def group(self) -> str:
        """Its name in the file. Loading makes an upstream of each of its `keys`."""
        return self.name

    @property
    def loaded_key(self) -> Mapping[str, str] | None:
        """What loading found in its key file, or through its cloud's library."""
        return None

    @property
    def base_urls(self) -> tuple[str, ...]:
        """Without `/v1`, unless a version further up the path would then be taken for the API's."""
        roots = ((url.rstrip("/"), url.rstrip("/").removesuffix("/v1")) for url in self.urls)
        return tuple(url if holds_a_version(root) else root for url, root in roots)


class Tenant(Section, frozen=True):
    name: Name
    key_hashes: tuple[KeyHash, ...] = ()
    models: tuple[str, ...] = ("*",)
    rpm: Count | None = None
    tpm: Count | None = None
    daily_spend: Count | None = None
    daily_warm_spend: Whole | None = None
    """With `daily_spend`: in uncached-token units, over a sliding day."""
    priority: Priority = "normal"
    weight: Positive = 1.0
    content_class: str = "internal"
    api_key_envs: dict[str, str] = {}
    """The tenant's own credential for an upstream, by that upstream's name."""
    daily_usd: Dollars | None = None
    monthly_usd: Dollars | None = None
    """With `daily_usd`: the whole bill, by UTC calendar day and month."""
    allow_unpriced: bool = False
    """Whether, under such a cap, it may use models that have no price and so do not count."""
    keys: dict[KeyName, KeyHash] = {}
    """As `key_hashes`, each with the name that its usage is shown under."""
    markers: MarkerMode | None = None
    """Overrides the upstream's."""

    @property
    def key_names(self) -> dict[str, str]:
        """By hash. A key with no name goes by the start of its hash."""
        unnamed = {each: each[: len("sha256:") + 8] for each in self.key_hashes}
        return unnamed | {each: name for name, each in self.keys.items()}


EVERYONE = Tenant("default")
"""The one tenant of a gateway that has none configured."""


class Redis(Section, frozen=True):
    url: str
    password_env: str | None = None
    mode: Literal["standalone", "cluster", "sentinel"] = "standalone"
    sentinels: tuple[str, ...] = ()
    """`host:port` of each sentinel. The host of `url` is then the name of the service."""
    namespace: Name = "warmgate"
    timeout_seconds: Positive = 1.0
    on_failure: Literal["local-share", "fail-closed"] = "local-share"
    gateways: Count = 1
    """The fewest gateways to assume when dividing a budget while Redis is away."""


class Queue(Section, frozen=True):
    seconds: Annotated[float, Meta(ge=0, le=86_400)] = 120.0
    requests: Count = 10_000
    ageing_seconds: Positive = 20.0
    hold_cold_bursts: bool = False


class Warming(Section, frozen=True):
    margin: Share = 0.2
    spend_share: Share = 0.2
    fixed_refreshes: Whole = 3
    prompt_mebibytes: Positive = 512
    prompt_seconds: Positive = 86_400
    tracked_prefixes: Count = 200_000


class Http(Section, frozen=True):
    body_mebibytes: Positive = 64
    buffered_mebibytes: Positive = 1024
    connect_seconds: Positive = 10
    upstream_stall_seconds: Positive = 600
    client_send_seconds: Positive = 10
    client_stall_seconds: Positive = 120
    drain_seconds: Positive = 120
    allowed_origins: tuple[str, ...] = ()
    """Patterns for the web pages that may call the gateway."""
    allowed_hosts: tuple[str, ...] = ()
    """Patterns for its own names, beyond loopback's, on routes that no key guards."""
    upload_mebibytes: Positive = 1024


class StoredState(Section, frozen=True):
    """How long the owner of what an upstream stores is remembered after its last use."""

    response_days: Annotated[float, Meta(gt=0, le=36_500)] = 30
    other_days: Annotated[float, Meta(gt=0, le=36_500)] = 365


class Config(Section, frozen=True):
    upstreams: Annotated[tuple[Upstream, ...], Meta(min_length=1)]
    version: Literal[1] = 1
    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=1, le=65535)] = 8080
    workers: Annotated[int, Meta(ge=1, le=256)] = 1
    policy: PolicyName = "learned"
    warm_client_keys: bool = False
    record: str | None = None
    admin_key_hashes: tuple[KeyHash, ...] = ()
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    time_scale: Annotated[float, Meta(ge=0.001, le=100_000)] = 1.0
    """How many policy seconds pass in a real one. Only a replay at `--speed` changes it."""
    tenants: tuple[Tenant, ...] = ()
    redis: Redis | None = None
    queue: Queue = Queue()
    warming: Warming = Warming()
    http: Http = Http()
    state: Annotated[str, Meta(min_length=1)] | None = None
    """The folder in which a gateway with no Redis keeps spend, usage history and what it has learned."""
    causes_mebibytes: Annotated[float, Meta(ge=0, le=1e6)] = 32
    """For the hashes of recent requests, by which misses are explained. 0 explains none."""
    stored_state: StoredState = StoredState()
