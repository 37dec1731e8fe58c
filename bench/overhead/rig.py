"""The stub, Redis, and each proxy as it is set up for measuring."""

import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from bench.engines.launch import ROOT
from bench.overhead.load import CLIENT_KEY
from bench.overhead.stub import CLAUDE, MODEL
from bench.servers import run_litellm, run_redis, run_server, run_smg
from gateway.callers import hash_of
from loadgen.replay.processes import Server, free_port

PROXIES = {"warmgate": "warmgate", "bare": "bare aiohttp", "smg": "smg", "litellm": "LiteLLM"}
EARLIER = "earlier"
"""The proxy that `--against` adds."""
TITLES = PROXIES | {EARLIER: "earlier warmgate"}
WARMGATES = ("warmgate", EARLIER)
BRIEF_MODEL, BRIEF_TTL = "brief", 10
TRANSLATORS = ("warmgate", "litellm")

Running = AbstractAsyncContextManager[Server]

_WARMGATE = """
port = {port}
policy = "{policy}"
{settings}
redis = {{ url = "{redis}", namespace = "bench-{port}" }}
warming = {{ {warming} }}
tenants = [{{ name = "bench", key_hashes = ["{key_hash}"] }}]

[[upstreams]]
urls = ["{upstream}"]
{translation}
{markers}
api_key_env = "BENCH_UPSTREAM_KEY"
rpm = 100_000_000
tpm = 1_000_000_000_000
model = [
  {{ match = "{brief_model}", min_tokens = {min_tokens}, cache_ttl = {brief_ttl} }},
  {{ match = "*", min_tokens = {min_tokens}, usd_per_million_tokens = 3{breakpoints} }},
]
"""


@dataclass(frozen=True)
class Rig:
    folder: Path
    stub: Server
    second_stub_url: str
    redis: Server
    python: Sequence[str]
    """What runs warmgate: the interpreter, alone or with a profiler."""
    min_tokens: int
    earlier_checkout: Path | None = None
    translates: bool = False
    """Whether the proxies take the stub for Anthropic."""
    manages: bool = False
    """Whether warmgate takes the stub for a model with breakpoints, and places them."""

    def start(self, proxy: str) -> Running:
        if proxy == EARLIER:
            return self.warmgate(checkout=self.earlier_checkout)
        return {"warmgate": self.warmgate, "bare": self._bare, "smg": self._smg, "litellm": self._litellm}[
            proxy
        ]()

    def warmgate(
        self, policy: str = "learned", checkout: Path | None = None, settings: str = "", **warming: int
    ) -> Running:
        port = free_port()
        path = self.folder / f"warmgate-{port}.toml"
        path.write_text(
            _WARMGATE.format(
                port=port,
                policy=policy,
                settings=settings,
                redis=self.redis.url,
                warming=", ".join(f"{name} = {value}" for name, value in warming.items()),
                key_hash=hash_of(CLIENT_KEY),
                upstream=self.stub.url,
                translation='kind = "anthropic"\ntranslate = true' if self.translates else "",
                markers='markers = "manage"' if self.manages else "",
                breakpoints=", breakpoints = true" if self.manages else "",
                min_tokens=self.min_tokens,
                brief_model=BRIEF_MODEL,
                brief_ttl=BRIEF_TTL,
            ),
            encoding="utf-8",
        )
        command = [*self.python, "-m", "gateway", "serve", "--config", path]
        environment = {"BENCH_UPSTREAM_KEY": "unused"}
        log = path.with_suffix(".log")
        # `python -m` looks in its working folder first, so that folder decides whose code runs.
        return run_server(command, port, log, "/readyz", environment=environment, folder=checkout or ROOT)

    def _bare(self) -> Running:
        port = free_port()
        command = [sys.executable, "-m", "bench.overhead.bare", port, self.stub.url]
        return run_server(command, port, self.folder / "bare.log")

    def _smg(self) -> Running:
        """Two workers, so that it has a choice to make by prefix."""
        return run_smg([self.stub.url, self.second_stub_url], self.folder)

    def _litellm(self) -> Running:
        deployment = {"model": "openai/gpt-4o-mini", "api_base": f"{self.stub.url}/v1", "api_key": "unused"}
        if self.translates:
            deployment |= {"model": f"anthropic/{CLAUDE}", "api_base": self.stub.url}
        config = {
            "model_list": [
                {"model_name": CLAUDE if self.translates else MODEL, "litellm_params": deployment}
            ],
            "general_settings": {"master_key": CLIENT_KEY},
        }
        return run_litellm(config, self.folder)


@asynccontextmanager
async def build_rig(
    folder: Path, python: Sequence[str], min_tokens: int, earlier_checkout: Path | None = None
) -> AsyncIterator[Rig]:
    second_port, port = free_port(), free_port()
    command = [sys.executable, "-m", "bench.overhead.stub", second_port, port]
    async with run_server(command, port, folder / "stub.log") as stub, run_redis(folder) as redis:
        yield Rig(
            folder, stub, f"http://127.0.0.1:{second_port}", redis, python, min_tokens, earlier_checkout
        )
