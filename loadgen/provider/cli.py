"""`loadgen provider`."""

import asyncio
import signal
import sys
from typing import Annotated

import uvloop
from typer import Option

from gateway.errors import BadInput
from loadgen.flags import check_ranges
from loadgen.provider.limiter import Shape
from loadgen.provider.settings import Counting, Dialect, Settings

_DEFAULTS = Settings()


def provider(
    host: Annotated[str, Option(help="Address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="Port to listen on; 0 picks a free one.")] = 8000,
    dialect: Annotated[Dialect, Option(help="Whose cache, limits and refusals to imitate.")] = "plain",
    model: Annotated[list[str] | None, Option(help="A model to list. Any name is served.")] = None,
    cache_ttl: Annotated[float | None, Option(help="Seconds that a prefix stays cached.")] = None,
    min_tokens: Annotated[int | None, Option(min=0, help="Shortest prompt that is cached.")] = None,
    cache_tokens: Annotated[int, Option(min=1, help="Size of an engine's cache.")] = _DEFAULTS.cache_tokens,
    rpm: Annotated[int | None, Option(min=1, help="Requests a minute, per key.")] = None,
    tpm: Annotated[int | None, Option(min=1, help="Tokens a minute, per key.")] = None,
    otpm: Annotated[int | None, Option(min=1, help="Output tokens a minute, per key.")] = None,
    limiter: Annotated[Shape | None, Option(help="Sliding window or token bucket.")] = None,
    counting: Annotated[Counting | None, Option(help="What --tpm counts.")] = None,
    limit_headers: Annotated[bool, Option(help="Send rate-limit headers.")] = True,
    latency: Annotated[float, Option(help="Seconds added to every first token.")] = _DEFAULTS.latency,
    prefill_rate: Annotated[float, Option(help="Uncached tokens a second.")] = _DEFAULTS.prefill_rate,
    token_interval: Annotated[float, Option(help="Seconds between output tokens.")] = 0.0,
    output_tokens: Annotated[int, Option(min=0, help="Length of an answer.")] = _DEFAULTS.output_tokens,
    speed: Annotated[float, Option(help="Divide every time, the TTL and the limits' minute by this.")] = 1.0,
) -> None:
    """Serve a simulated provider or engine, with a prefix cache and rate limits of its own."""
    check_ranges(
        ("--cache-ttl", cache_ttl, 0.001, 1e7),
        ("--latency", latency, 0, 1e6),
        ("--prefill-rate", prefill_rate, 0.001, 1e15),
        ("--token-interval", token_interval, 0, 1e6),
        ("--speed", speed, 0.001, 100_000),
    )
    serve(
        Settings(
            host=host,
            port=port,
            dialect=dialect,
            models=tuple(model or _DEFAULTS.models),
            ttl=cache_ttl,
            min_tokens=min_tokens,
            cache_tokens=cache_tokens,
            rpm=rpm,
            tpm=tpm,
            otpm=otpm,
            limiter=limiter,
            counting=counting,
            limit_headers=limit_headers,
            latency=latency,
            prefill_rate=prefill_rate,
            token_interval=token_interval,
            output_tokens=output_tokens,
            time_scale=speed,
            log_bodies=False,
        )
    )


def serve(settings: Settings) -> None:
    try:
        uvloop.run(_serve_until_signalled(settings))
    except OSError as error:
        raise BadInput(f"cannot listen on {settings.host}:{settings.port}: {error.strerror}") from error


async def _serve_until_signalled(settings: Settings) -> None:
    from loadgen.provider.server import Provider  # `loadgen --help` need not wait for it.

    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with Provider(settings) as server:
        print(f"Simulated provider ({settings.dialect}) at {server.url}", file=sys.stderr, flush=True)
        await stop.wait()
