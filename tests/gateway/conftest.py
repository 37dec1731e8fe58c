import contextlib

import pytest
from aiohttp import web

from loadgen.provider.server import Provider
from loadgen.provider.settings import Settings


@pytest.fixture
async def start_provider():
    async with contextlib.AsyncExitStack() as stack:
        yield lambda **settings: stack.enter_async_context(Provider(Settings(**settings)))


@pytest.fixture
async def provider(start_provider):
    return await start_provider()


@pytest.fixture
async def start_scripted():
    """An upstream that does just what a test says, where the simulated provider is too well behaved."""
    runners = []

    async def start(handler):
        async def handle(request):
            return await handler(request.clone(client_max_size=1 << 30))

        runners.append(web.ServerRunner(web.Server(handle, handler_cancellation=True), shutdown_timeout=0.1))
        await runners[-1].setup()
        await web.TCPSite(runners[-1], "127.0.0.1", 0).start()
        return f"http://127.0.0.1:{runners[-1].addresses[0][1]}"

    yield start
    for runner in runners:
        await runner.cleanup()
