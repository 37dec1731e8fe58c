"""The end of the admit phase on an engine: the wait for a request's turn on its replica, and its steps."""

import asyncio
import contextlib
import functools
import secrets

import aiohttp

from gateway.apis.base import ReplyReading
from gateway.budgets._guard import NOTHING, ReservationGuard
from gateway.errors import Refusal
from gateway.request._attempt import Attempt
from gateway.upstream._send import send, whole_body
from gateway.upstream.replicas import Replica
from gateway.warm.prompts import HeldPrompt
from policies.events import Usage
from policies.routing._queue import Standing
from policies.routing._steps import Cut

_STALE_RESERVATION_SECONDS = 1.0
_POLL_SECONDS = 0.25
_LARGEST_STEPPED_BYTES = 4 << 20
_MOST_STEPPED_LINKS = 10_000
"""A step's body is cut on the event loop."""


def standing_of(attempt: Attempt) -> Standing | None:
    """None on a provider, whose queue is its own."""
    prepared = attempt.prepared
    if not prepared.backend.hosting.has_replicas:
        return None
    exchange, channel, request = prepared.exchange, prepared.channel, prepared.request
    may_step = (
        request is not None
        and not request.protected
        and not channel.unsafe_field(exchange.reading)
        # To a limiter each step would be one more request, of the whole prompt so far.
        and not channel.quota.budgets
        and len(prepared.body) <= _LARGEST_STEPPED_BYTES
        and len(request.chain) <= _MOST_STEPPED_LINKS
    )
    tenant = exchange.caller.tenant
    return Standing(exchange.reading.stream, exchange.hints.priority, tenant.name, tenant.weight, may_step)


async def wait_for_turn(attempt: Attempt) -> None:
    """The wait is one that the engine would have made, so it is not held against the request's deadline."""
    prepared = attempt.prepared
    clock = prepared.backend.services.clock
    began = clock()
    await attempt.slot.wait(functools.partial(_send_step, attempt))
    waited = clock() - began
    prepared.exchange.deadline += waited
    if prepared.channel.quota.budgets and waited > _STALE_RESERVATION_SECONDS:
        await _reserve_again(attempt)


async def _reserve_again(attempt: Attempt) -> None:
    """The upstream counts a request from when it gets it, so an old charge would expire too soon."""
    services, stale = attempt.prepared.backend.services, attempt.budget.reservation
    stale.settle(NOTHING, services.clock())
    name, deadline = secrets.token_hex(8), services.clock() + services.config.queue.seconds
    while True:
        fresh = services.budgets.reservation(list(stale.budgets), stale.costs, "real")
        answer = await fresh.for_request(name, 0)
        if answer.granted:
            attempt.budget = ReservationGuard(fresh, services.clock)
            return
        if services.clock() > deadline:
            message = f"The wait timed out: traffic is at {fresh.budgets[answer.blocker].describe()}."
            raise Refusal(429, "rate_limit_exceeded", message, answer.wait / 1000)
        await asyncio.sleep(min(answer.wait / 1000, _POLL_SECONDS))


async def _send_step(attempt: Attempt, cut: Cut, replica: Replica) -> Usage | None:
    """Prefills the start of the prompt, as a warm would. If that fails, the request just goes whole."""
    prepared, reply = attempt.prepared, ReplyReading()
    exchange, channel, services = prepared.exchange, prepared.channel, prepared.backend.services
    with (
        contextlib.suppress(aiohttp.ClientError, OSError, Refusal),
        services.watchdog.patience(services.config.http.upstream_stall_seconds),
    ):
        # The body already has its salt and its priority.
        part = HeldPrompt(exchange.api, prepared.body, "", exchange.caller).cut(cut.links)
        async with await send(
            services.session,
            channel.profile,
            replica.url,
            exchange.api.path,
            query=prepared.query,
            headers=prepared.headers,
            credential=prepared.credential,
            body=part.warm_body(channel.warm_style, cut.part),
            egress=prepared.backend.egress,
        ) as upstream:
            if upstream.status < 300:
                exchange.api.read_reply(await whole_body(upstream), reply)
    if reply.usage is None:
        return None
    usage = replica.with_count(reply.usage, exchange.api.path)
    prefilled = usage.input_tokens - (usage.read_tokens or 0)
    attempt.slot.stepped_tokens += prefilled
    prepared.backend.tally.stepped(prefilled)
    return usage
