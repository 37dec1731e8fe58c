"""A running gateway: its upstreams, and the loops that each of them keeps going."""

import asyncio
import functools
from collections.abc import Awaitable, Callable

from gateway import config
from gateway._services import Services
from gateway.callers import Callers
from gateway.observe import log
from gateway.request._intake import Intake
from gateway.upstream._news import CacheNews
from gateway.upstream.backend import Backend
from gateway.warm._learning import share_model
from gateway.warm._purge import purge_protected
from gateway.warm.loop import WarmLoop
from policies.content import is_protected

_SAVE_MODEL_SECONDS = 30
_ACCOUNTS_SECONDS = 1
_NAME_AN_ACCOUNT = ("kind", "api_key_env", "api_key_file", "aws_profile", "account")


async def keep_running(loop: Callable[[], Awaitable[None]]) -> None:
    """A fault in a background loop is logged, and must not end warming or budgets for good."""
    while True:
        try:
            await loop()
        except Exception as error:
            log.error("background_failure", **log.describe(error))
        await asyncio.sleep(1)


def _is_same_account(backend: Backend, new: config.Upstream) -> bool:
    old = backend.config
    is_same_key = all(getattr(old, name) == getattr(new, name) for name in _NAME_AN_ACCOUNT)
    return is_same_key and backend.hosting.keeps_its_cache(old, new)


def _lost_authority(old: config.Tenant, new: config.Tenant | None) -> bool:
    """Whether a reload took something from a tenant that its held prompts may depend on."""
    return (
        new is None
        or not old.key_names.keys() <= new.key_names.keys()
        or not set(old.models) <= set(new.models)
        or old.api_key_envs != new.api_key_envs
        or is_protected(new.content_class)
    )


class Gateway(Intake):
    """Builds a backend for each configured upstream, and keeps it and its loops in step with reloads."""

    def __init__(self, services: Services) -> None:
        super().__init__(services)
        self._loops: dict[Backend, list[asyncio.Task[None]]] = {}

    async def start(self) -> None:
        await self.configure(self.services.config)

    async def configure(self, settings: config.Config) -> None:
        """Requests in flight finish under the settings that they began with."""
        services = self.services
        old, services.config = services.config, settings
        self.callers = Callers(settings)
        services.budgets.wallets.configure(settings.tenants)
        revoked = [
            tenant.name
            for tenant in old.tenants or (config.EVERYONE,)
            if _lost_authority(tenant, services.tenant(tenant.name))
            or old.warm_client_keys > settings.warm_client_keys
        ]
        backends = {}
        for upstream in settings.upstreams:
            backend = self.backends.get(upstream.name)
            if backend and _is_same_account(backend, upstream):
                for scope in {scope for tenant in revoked for scope in backend.scopes_of(tenant)}:
                    backend.warmer.drop_scope(scope)
                backend.configure(upstream)
            else:
                backend = Backend(services, upstream)
            backends[upstream.name] = backend
        self.backends = backends
        for backend in self._loops.keys() - backends.values():
            for task in self._loops.pop(backend):
                task.cancel()
        added = [backend for backend in backends.values() if backend not in self._loops]
        for backend in backends.values():
            warm_loop = WarmLoop(backend)
            warm_loop.pin_listed_prompts()
            if backend in added:
                self._start_loops(backend, warm_loop)
        for backend in added:  # Last, since they all take requests during these waits.
            await _restore_model(backend)

    async def stop(self) -> None:
        tasks = [task for tasks in self._loops.values() for task in tasks]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for backend in self.backends.values():
            await backend.ledgers.post()
            if backend.peers:
                await backend.peers.flush()
            await share_model(backend)
        await self._store_accounts()

    async def keep_accounts(self) -> None:
        """A process that is killed loses only what it used since the last turn."""
        while True:
            await asyncio.gather(self._store_accounts(), asyncio.sleep(_ACCOUNTS_SECONDS))

    async def _store_accounts(self) -> None:
        wallets = self.services.budgets.wallets
        wallets.post()
        await asyncio.gather(wallets.read(), self.services.state.flush())

    def _start_loops(self, backend: Backend, warm_loop: WarmLoop) -> None:
        loops: list[Callable[[], Awaitable[None]]] = [backend.fleet.watch, warm_loop.refresh]
        loops.append(functools.partial(purge_protected, backend))
        if backend.hosting.has_replicas:
            loops.append(warm_loop.refill)
        if backend.peers:
            loops.append(backend.peers.run)
            if backend.hosting.has_replicas:
                loops.append(CacheNews(backend).run)
        if self.services.state.history:
            loops.append(functools.partial(_save_model_later, backend))
        self._loops[backend] = [asyncio.create_task(keep_running(loop)) for loop in loops]


async def _restore_model(backend: Backend) -> None:
    try:
        await backend.load_model()
    except ValueError as error:
        log.warning("model_not_restored", upstream=backend.config.name, cause=str(error))


async def _save_model_later(backend: Backend) -> None:
    await asyncio.sleep(_SAVE_MODEL_SECONDS)
    await share_model(backend)
