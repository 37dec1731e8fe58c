"""`python -m bench.quota`. All arms run at once through the same gateways, each with its own provider."""

import asyncio
import os
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Annotated, NamedTuple

import typer
import uvloop
from typer import Option

from bench.quota import fairness, saturation
from bench.quota.limiters import BUCKET, LIMITERS, WINDOW, Limiter
from bench.quota.traffic import TPM, Call, key_of, send, troubles
from bench.servers import NOT_INSTALLED, allow_many_sockets, is_installed, run_litellm, run_redis
from bench.tables import markdown, progress
from gateway.callers import hash_of
from gateway.errors import run_command
from loadgen.provider.server import Provider
from loadgen.replay.processes import run_gateway

GATEWAYS = 3


class Lane(NamedTuple):
    """A model name that leads to one arm's provider."""

    model: str
    limiter: Limiter
    provider: Provider
    calls: list[Call]
    gateways: int


class Run:
    def __init__(self, stack: AsyncExitStack, seconds: float, seed: int) -> None:
        self._stack, self._seconds, self._seed = stack, seconds, seed
        self._lanes: dict[str, list[Lane]] = {"warmgate": [], "LiteLLM": []}
        self._saturations: list[saturation.Saturation] = []
        self._fairnesses: list[fairness.Fairness] = []

    async def add_saturation(self, gateway: str, limiter: Limiter) -> None:
        calls = saturation.calls(self._seconds, self._seed)
        provider = await self._add_lane(gateway, limiter, calls, GATEWAYS)
        self._saturations.append(saturation.Saturation(gateway, limiter, provider, calls))

    async def add_fairness(self, gateways: int, large_from: str) -> None:
        calls = fairness.calls(large_from, self._seconds, self._seed)
        provider = await self._add_lane("warmgate", BUCKET, calls, gateways)
        self._fairnesses.append(fairness.Fairness(gateways, large_from, provider, calls))

    async def report(self) -> str:
        redis = await self._stack.enter_async_context(run_redis(self._folder()))
        urls = await self._warmgates(redis.url)
        sends = [(lane, [url + lane.limiter.path for url in urls]) for lane in self._lanes["warmgate"]]
        if self._lanes["LiteLLM"]:
            urls = [f"{url}/v1/chat/completions" for url in await self._litellms(redis.url)]
            sends += [(lane, urls) for lane in self._lanes["LiteLLM"]]
        progress(f"Sending for {self._seconds:g} s")
        began = time.monotonic()
        await asyncio.gather(
            *(
                send(lane.calls, urls[: lane.gateways], lane.model, began, self._seconds)
                for lane, urls in sends
            )
        )
        return "\n".join(
            (
                markdown(saturation.HEADER, (arm.row(began, self._seconds) for arm in self._saturations)),
                markdown(fairness.HEADER, (arm.row() for arm in self._fairnesses)),
                troubles([call for lane, _ in sends for call in lane.calls], began),
            )
        )

    async def _add_lane(self, gateway: str, limiter: Limiter, calls: list[Call], gateways: int) -> Provider:
        provider, lanes = await self._stack.enter_async_context(limiter.provider()), self._lanes[gateway]
        lanes.append(Lane(f"arm-{len(lanes)}", limiter, provider, calls, gateways))
        return provider

    def _folder(self) -> Path:
        return Path(self._stack.enter_context(tempfile.TemporaryDirectory()))

    async def _warmgates(self, redis_url: str) -> list[str]:
        upstreams = [
            {"name": model, "models": [model], "urls": [provider.url], "kind": limiter.kind, "tpm": TPM}
            for model, limiter, provider, *_ in self._lanes["warmgate"]
        ]
        tenants = [{"name": name, "key_hashes": [hash_of(key_of(name))]} for name in fairness.TENANTS]
        config = {"redis": {"url": redis_url}, "upstreams": upstreams, "tenants": tenants}
        servers = (run_gateway(config, self._folder()) for _ in range(GATEWAYS))
        return [(await self._stack.enter_async_context(server)).url for server in servers]

    async def _litellms(self, redis_url: str) -> list[str]:
        """`itpm` reserves before sending, which `tpm` does not. Retries would only add refusals."""
        deployments = [
            {
                "model_name": model,
                "litellm_params": {
                    "model": f"{limiter.kind}/simulated",
                    "api_base": provider.url + ("" if limiter.kind == "anthropic" else "/v1"),
                    "api_key": "unused",
                    "itpm": TPM,
                    "max_retries": 0,
                },
            }
            for model, limiter, provider, *_ in self._lanes["LiteLLM"]
        ]
        router = {
            "redis_url": redis_url,
            "optional_pre_call_checks": ["enforce_model_rate_limits"],
            "enable_pre_call_checks": True,
            "num_retries": 0,
            "disable_cooldowns": True,
        }
        general = {"master_key": key_of(saturation.TENANT)}
        config = {"model_list": deployments, "router_settings": router, "general_settings": general}
        servers = (run_litellm(config, self._folder()) for _ in range(GATEWAYS))
        return [(await self._stack.enter_async_context(server)).url for server in servers]


def main(
    minutes: Annotated[int, Option(min=3, max=60, help="Real minutes of traffic.")] = 5,
    litellm: Annotated[bool, Option(help="Run LiteLLM beside warmgate.")] = True,
    seed: int = 1,
) -> None:
    """Overload three gateways that share a Redis, and print what the providers saw, as Markdown."""

    async def measure() -> str:
        async with AsyncExitStack() as stack:
            run = Run(stack, 60 * minutes, seed)
            for limiter in LIMITERS:
                await run.add_saturation("warmgate", limiter)
                if litellm and is_installed("litellm") and limiter in (BUCKET, WINDOW):
                    await run.add_saturation("LiteLLM", limiter)
            for gateways in (1, GATEWAYS):
                for tenant in fairness.TENANTS:
                    await run.add_fairness(gateways, tenant)
            return await run.report()

    allow_many_sockets()
    print(uvloop.run(measure()))
    if litellm and not is_installed("litellm"):
        print(f"LiteLLM was not measured, as it is {NOT_INSTALLED}.")
    print(f"{os.cpu_count()} cores, load average {os.getloadavg()[1]:.1f}; the providers are simulated.")


if __name__ == "__main__":
    run_command(lambda: typer.run(main))
