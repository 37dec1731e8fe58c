"""One serving process: start-up, signals, housekeeping and draining."""

import asyncio
import contextlib
import itertools
import os
import signal
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable

import aiohttp
import uvloop
from aiohttp import web
from msgspec.structs import replace

from gateway._services import Services
from gateway.config import Config, PolicyName
from gateway.errors import BadInput
from gateway.observe import log, metrics
from gateway.process import _heap, config_file
from gateway.process._credentials import failed_logins
from gateway.process._workers import own_report, publish
from gateway.process.app import App
from gateway.process.core import Gateway, keep_running
from gateway.process.gauges import Gauges
from gateway.process.launch import Launch
from gateway.state._store import open_state
from gateway.upstream._session import open_session
from policies._selection import load_scheduler, scheduler_is_loaded
from policies.warming import POLICIES

_FIXED_AT_START = ("host", "port", "workers", "redis", "state", "record", "time_scale", "causes_mebibytes")
_HOUSEKEEPING_SECONDS = 0.5
_BEATS_A_YOUNG_COLLECTION = 20
_BEATS_A_FULL_COLLECTION = 1200
_KEEPALIVE_SECONDS = 75
_LONGEST_HEADER_BYTES = 16_384
_UNREAD_BODY_SECONDS = 5


def serve(launch: Launch, listener: socket.socket) -> None:
    log.configure(launch.config.log_level)
    _heap.take_charge()  # Before any Redis call too, which its pause could time out.
    log.write_in_background()
    if launch.recorder:
        launch.recorder.write_in_background()
    try:
        uvloop.run(_serve(launch, listener))
    finally:
        metrics.flush()
        if launch.recorder:
            launch.recorder.flush()
        log.flush()


@contextlib.asynccontextmanager
async def _running(loop: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
    task = asyncio.create_task(keep_running(loop))
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


async def _serve(launch: Launch, listener: socket.socket) -> None:
    settings = launch.config
    async with contextlib.AsyncExitStack() as stack:
        session = open_session(aiohttp.ClientTimeout(sock_connect=settings.http.connect_seconds))
        await stack.enter_async_context(session)
        state = await stack.enter_async_context(open_state(settings))
        for loop in state.loops:
            await stack.enter_async_context(_running(loop))
        gateway = Gateway(Services(settings, session, state, launch.recorder))
        await stack.enter_async_context(_running(gateway.services.watchdog.run))
        await stack.enter_async_context(_running(gateway.custody.owners.save_late))
        await gateway.start()
        stack.push_async_callback(gateway.stop)
        server = _Server(launch, gateway)
        await stack.enter_async_context(_running(server.keep_house))
        await stack.enter_async_context(_running(gateway.keep_accounts))
        await stack.enter_async_context(_running(server.follow_policy_switch))
        await server.serve(listener)


class _Server:
    """Listens until it is told to stop, and applies reloads and policy switches meanwhile."""

    def __init__(self, launch: Launch, gateway: Gateway) -> None:
        self._launch = launch
        self._gateway = gateway
        self._services = gateway.services
        self._loaded = launch.config
        self._gauges = Gauges(gateway)
        self._app = App(gateway, self._gauges, self._set_policy)
        self._http = web.Server(
            self._app,
            handler_cancellation=True,
            access_log=None,
            keepalive_timeout=_KEEPALIVE_SECONDS,
            max_field_size=_LONGEST_HEADER_BYTES,
            lingering_time=_UNREAD_BODY_SECONDS,
        )
        self._signals: asyncio.Queue[int] = asyncio.Queue()
        self._silent_since: dict[web.RequestHandler, float] = {}
        self._loading: asyncio.Task[None] | None = None
        self._parent = os.getppid()
        self._is_recording = launch.recorder is not None

    async def serve(self, listener: socket.socket) -> None:
        for number in (signal.SIGHUP, signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._signals.put_nowait, number)
        if self._launch.is_replacement:
            await self._reload()
        runner = web.ServerRunner(self._http, shutdown_timeout=1)
        await runner.setup()
        try:
            await web.SockSite(runner, listener, backlog=4096).start()
            self._announce()
            while await self._signals.get() == signal.SIGHUP:
                await self._reload()
            await self._drain()
        finally:
            await runner.cleanup()
            publish(own_report(self._gateway))

    async def keep_house(self) -> None:
        for beat in itertools.count(1):
            due = time.monotonic() + _HOUSEKEEPING_SECONDS
            await asyncio.sleep(_HOUSEKEEPING_SECONDS)
            metrics.LOOP_LAG.observe(max(0.0, time.monotonic() - due))
            for reservation in self._services.budgets.open:
                reservation.renew()
            self._close_silent_connections()
            self._watch_recording()
            metrics.flush()
            if beat % _BEATS_A_YOUNG_COLLECTION == 0:
                _heap.tidy(fully=beat % _BEATS_A_FULL_COLLECTION == 0)
            if self._loaded.workers > 1 and os.getppid() != self._parent and not self._services.draining:
                self._signals.put_nowait(signal.SIGTERM)
            await self._gauges.read_budgets(older_than=_HOUSEKEEPING_SECONDS)
            if metrics.has_workers():  # A lone process updates its gauges when it is scraped.
                self._gauges.update()
                publish(own_report(self._gateway))

    async def follow_policy_switch(self) -> None:
        """Another worker may have been asked, or a reload may have left the policy for later."""
        while True:
            await asyncio.sleep(_HOUSEKEEPING_SECONDS)
            if self._wanted().policy != self._services.config.policy:
                await self._switch_policy()

    def _announce(self) -> None:
        settings = self._services.config
        cap = f"{settings.warming.spend_share:.0%} of the last day's real input spend"
        log.info(
            "ready",
            url=f"http://{settings.host}:{settings.port}",
            policy=settings.policy,
            warm_spend_cap=cap if self._services.policy.caps_spend else None,
            budgets="redis" if settings.redis else "in process",
            upstreams=[upstream.name for upstream in settings.upstreams],
        )
        for warning in config_file.warnings(settings):
            log.warning("config", warning=warning)

    def _wanted(self) -> Config:
        return replace(self._loaded, policy=self._launch.policy_switch.get() or self._loaded.policy)

    async def _apply_settings(self) -> None:
        """All of them at once, but for a policy whose scheduler has yet to load: the old one serves on."""
        wanted = self._wanted()
        if not _is_ready(wanted.policy):
            wanted = replace(wanted, policy=self._services.config.policy)
        await self._gateway.configure(wanted)

    async def _switch_policy(self) -> None:
        """If another is asked for while the scheduler loads, that one counts."""
        if not _is_ready(self._wanted().policy):
            self._loading = self._loading or asyncio.create_task(asyncio.to_thread(load_scheduler))
            await asyncio.shield(self._loading)
        await self._apply_settings()

    async def _set_policy(self, policy: PolicyName) -> None:
        self._launch.policy_switch.set(policy)
        log.info("policy_changed", policy=policy)
        await self._switch_policy()

    async def _reload(self) -> None:
        try:
            fresh = await asyncio.to_thread(self._launch.reload)  # The disk may be slow.
            if fixed := [
                name for name in _FIXED_AT_START if getattr(fresh, name) != getattr(self._loaded, name)
            ]:
                raise BadInput(f"{', '.join(fixed)} cannot change without a restart")
        except BadInput as error:
            metrics.RELOADS.labels("refused").inc()
            log.error("reload_refused", cause=str(error))
            return
        if fresh.policy != self._loaded.policy and not self._launch.is_replacement:
            self._launch.policy_switch.set(None)
        self._launch.is_replacement = False
        self._loaded = fresh
        log.configure(fresh.log_level)
        for upstream, cause in failed_logins(fresh):
            log.warning("login_kept", upstream=upstream, cause=cause)
        await self._apply_settings()
        metrics.RELOADS.labels("applied").inc()
        log.info("reloaded", policy=self._wanted().policy)

    async def _drain(self) -> None:
        """Keeps listening meanwhile, so that `/readyz` can say why. Another Ctrl-C cuts it short."""
        self._services.draining = True
        log.info("draining", requests=self._app.in_flight)
        deadline = time.monotonic() + self._services.config.http.drain_seconds
        while self._app.in_flight and time.monotonic() < deadline:
            with contextlib.suppress(TimeoutError):
                number = await asyncio.wait_for(self._signals.get(), 0.05)
                # Workers hear a terminal's or a service manager's signal twice: direct, and passed on.
                if number == signal.SIGINT and self._loaded.workers == 1:
                    return

    def _watch_recording(self) -> None:
        if self._is_recording and (recorder := self._services.recorder) and recorder.failure:
            self._is_recording = False
            log.error("recording_stopped", cause=recorder.failure)

    def _close_silent_connections(self) -> None:
        """Drops those that have not managed one set of headers. Idle ones get the keep-alive time."""
        now, heard = time.monotonic(), self._app.connections_heard
        connections = self._http.connections
        heard.intersection_update(connections)
        self._silent_since = {
            each: self._silent_since.get(each, now) for each in connections if each not in heard
        }
        for connection, since in self._silent_since.items():
            if now - since > self._services.config.http.client_send_seconds:
                connection.force_close()


def _is_ready(policy: PolicyName) -> bool:
    return scheduler_is_loaded() or not POLICIES[policy].uses_scheduler
