"""What a gateway has learned is added to the stored model once, however a save ends."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest
from redis.exceptions import OutOfMemoryError

from gateway.apis._sideline import Sideline
from gateway.config import Config, Redis, Upstream
from gateway.state._store import open_state
from gateway.upstream.quota import account_of
from gateway.warm._learning import share_model
from policies.warming.returns import ReturnModels
from tests.policies.test_shared_learning import returns_in, see_returns

UPSTREAM = Upstream(("http://unused",))


@pytest.mark.parametrize(
    ("store", "is_written", "failure"),
    [
        ("redis", True, TimeoutError),
        ("redis", True, asyncio.CancelledError),
        ("redis", False, OutOfMemoryError),
        ("folder", True, asyncio.CancelledError),
        ("folder", False, OSError),
    ],
)
async def test_evidence_counts_once_after_a_save_that_fails(
    request, tmp_path, monkeypatch, store, is_written, failure
):
    if store == "redis":
        where = {"redis": Redis(request.getfixturevalue("redis_server").url, timeout_seconds=20)}
    else:
        where = {"state": str(tmp_path)}
    async with open_state(Config((UPSTREAM,), **where)) as state:
        models, services = ReturnModels(), SimpleNamespace(state=state, sideline=Sideline())
        backend = SimpleNamespace(services=services, config=UPSTREAM, warmer=SimpleNamespace(models=models))
        see_returns(models, 2)
        await share_model(backend)
        see_returns(models, 5, 500)

        holder, name = (state.link, "run") if state.link else (state._database, "save")
        write, failures = getattr(holder, name), [failure]

        async def fail(*arguments):
            if not failures:
                return await write(*arguments)
            if is_written:
                await write(*arguments)
            raise failures.pop()

        monkeypatch.setattr(holder, name, fail)
        with contextlib.suppress(asyncio.CancelledError):
            await share_model(backend)
        await share_model(backend)
        assert not failures
        stored = await state.load("model", account_of(UPSTREAM).encode())
        assert returns_in(stored) == returns_in(models.export()) == pytest.approx(7, 0.01)
