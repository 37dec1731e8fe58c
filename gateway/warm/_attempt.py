"""One warm's phases, from the moment that the scheduler chose it."""

import asyncio
import contextlib
import math

import aiohttp

from gateway.apis.base import NoSafeWarm, ReplyReading
from gateway.budgets._guard import NOTHING, ONE_REQUEST, ReservationGuard
from gateway.callers import Caller
from gateway.errors import Refusal
from gateway.observe import log
from gateway.upstream._peers import Owner
from gateway.upstream._reply_errors import status_in, wait_asked
from gateway.upstream._send import NEVER_ARRIVED, send, whole_body
from gateway.upstream.backend import Backend, matches
from gateway.upstream.channel import WARM_PRIORITY, Channel
from gateway.upstream.replicas import Replica
from gateway.warm._purge import fingerprints_of
from gateway.warm._turns import Turns
from gateway.warm.prompts import HeldPrompt
from policies.content import is_protected
from policies.events import Request, Usage, Warm, session_of
from policies.timing import timing

_NOTES = {
    "no_headroom": "the quota has no room for what it would use if it missed",
    "spend_cap": "a spend cap has no room for what it would cost if it missed",
    "too_late": "it expired while it waited for other refreshes to be answered",
}


class _NotSent(Exception):
    """Carries the reason, as a metric label."""


async def run_warm(
    backend: Backend, warm: Warm, replica: Replica | None = None, turns: Turns | None = None
) -> Usage | None:
    """Returns its usage if the upstream took it. The warmer hears how it ended, also on cancellation."""
    attempt, turns, why_not = _WarmAttempt(backend, warm), turns or Turns(), ""
    try:
        channel = attempt.route()
        with attempt.budget(channel) as budget, contextlib.ExitStack() as turn:
            async with turns.queue(warm.lane):
                await attempt.reserve(channel, budget, turns)
                turn.enter_context(turns.taken(warm.lane))
            if await attempt.claim():
                await attempt.send(channel, budget, attempt.prepare(channel), replica or attempt.home())
    except _NotSent as reason:
        backend.skipped(why_not := str(reason))
    except Refusal as refusal:
        backend.tally.skipped("no_safe_warm", refusal.field if isinstance(refusal, NoSafeWarm) else "body")
    finally:
        attempt.verify(_NOTES.get(why_not, ""))
    return attempt.usage


class _WarmAttempt:
    def __init__(self, backend: Backend, warm: Warm) -> None:
        assert isinstance(warm.prompt, HeldPrompt)
        self._backend = backend
        self._services = backend.services
        self._warm = warm
        self._prompt = warm.prompt
        self._reply = ReplyReading()
        self._status = 0
        self._started: float | None = None
        self._was_cancelled = False
        self._was_handed_over = False
        self._booked: tuple[str | None, float | None] = None, None
        """The label of its model, and its cost in dollars."""

    @property
    def usage(self) -> Usage | None:
        """A reply with no usage is taken to have covered the whole prompt, with its cached count unknown."""
        return self._reply.usage or (Usage(self._warm.tokens[-1]) if 200 <= self._status < 300 else None)

    def route(self) -> Channel:
        """Under today's configuration, which may allow less than when the prompt was kept."""
        backend, prompt, lane = self._backend, self._prompt, self._warm.lane
        tenant = self._services.tenant(lane.tenant)
        if (
            tenant is None
            or is_protected(tenant.content_class)
            or not matches(lane.model, tenant.models)
            or (prompt.caller.credential and not self._services.config.warm_client_keys)
        ):
            backend.warmer.drop_scope(lane.scope)
            raise _NotSent("not_allowed")
        channel = backend.channel(Caller(tenant, lane.scope), prompt.api, lane.model, prompt.tier)
        if (
            not channel.can_warm
            or not matches(lane.model, backend.config.models)
            or channel.billing.escapes_its_cap
        ):
            raise _NotSent("not_allowed")
        if backend.hosting.is_billed and not channel.quota.budgets:
            raise _NotSent("limits_unknown")
        return channel

    async def claim(self) -> bool:
        """The last checks before it is sent. False if the prefix is another gateway's to warm."""
        services, peers, warmer, warm = self._services, self._backend.peers, self._backend.warmer, self._warm
        owner, used_at, said = Owner.OURS, 0.0, []
        if peers or warm.lane.tenant in services.protected.changed:
            said = await fingerprints_of(services, warm.lane, self._prompt, warm.speaker)
        if peers and (owner := await peers.any_protected(said)) == Owner.OURS:
            owner, used_at = await peers.claim(warm)
        now = services.clock()
        if owner == Owner.PROTECTED or services.protected.covers(warm.lane.tenant, said):
            warmer.protect(warm.key, now)
            raise _NotSent("protected")
        if owner == Owner.THEIRS:
            self._was_handed_over = True
            warmer.released(warm, used_at, now)
            return False
        if owner == Owner.ENDED:
            warmer.end_session(warm.lane.scope, session_of(warm.key), now)
        elif owner == Owner.UNKNOWN:
            raise _NotSent("redis_down")
        self._check_still_wanted()
        return True

    def prepare(self, channel: Channel) -> bytes:
        if channel.ignores_warm_cap:
            raise _NotSent("output_not_capped")
        if self._prompt.hosted_tool and channel.warms_generate:
            raise NoSafeWarm(self._prompt.hosted_tool)
        return channel.under_our_control(
            self._prompt.warm_body(channel.warm_style, self._warm.part), WARM_PRIORITY
        )

    def home(self) -> Replica:
        """Each URL of a provider may have a cache of its own."""
        backend, url = self._backend, self._prompt.base_url
        return next((each for each in backend.fleet.pool.replicas if each.url == url), backend.any_replica())

    def budget(self, channel: Channel) -> ReservationGuard:
        services, warm = self._services, self._warm
        budgets = channel.tenant_warm_budgets + channel.quota.budgets
        if self._backend.hosting.is_billed:
            share = services.config.warming.spend_share if services.policy.caps_spend else None
            budgets.append(self._backend.ledgers.warm_budget(warm.lane.scope, share, channel.lane.weight))
        # What it would take if it missed, since only its reply shows that it did not.
        terms = channel.lane.terms
        costs = channel.estimate(warm.tokens[-1], 0, terms.warm_output_tokens)
        dearer = warm.long_tokens * max(0.0, terms.long_write_price - terms.write_price)
        output = terms.warm_output_tokens * terms.output_price
        costs = costs._replace(spend=costs.spend + math.ceil(dearer + output))
        return ReservationGuard(services.budgets.reservation(budgets, costs, "warm"), services.clock)

    async def reserve(self, channel: Channel, budget: ReservationGuard, turns: Turns) -> None:
        """A refresh waits for those in flight, while their replies may make room for it."""
        warmer, clock, lane = self._backend.warmer, self._services.clock, self._warm.lane
        reservation, margin = budget.reservation, self._services.config.warming.margin
        while True:
            self._check_still_wanted()
            seconds_left = self._seconds_left()
            ahead = turns.on_model(lane)
            if len(ahead) < warmer.at_once(lane.model, clock()):
                ahead = turns.on_budgets(lane)
                answer = await reservation.for_warm(margin, [channel.quota.not_paused])
                if answer.granted:
                    return
                if answer.blocker == len(reservation.budgets):  # The condition that follows the budgets.
                    raise _NotSent("upstream_429")
                unit = reservation.budgets[answer.blocker].unit
                if not ahead or unit == "requests":
                    raise _NotSent("spend_cap" if unit in ("spend", "nano_usd") else "no_headroom")
            timeout = clock.real_seconds(seconds_left)
            await asyncio.wait(ahead, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)

    async def send(self, channel: Channel, budget: ReservationGuard, body: bytes, replica: Replica) -> None:
        services, prompt = self._services, self._prompt
        self._started = started = services.clock()
        budget.sending()
        was_answering = self._backend.is_answering
        try:
            with services.watchdog.patience(services.config.http.upstream_stall_seconds):
                async with await send(
                    services.session,
                    channel.profile,
                    replica.url,
                    prompt.api.path,
                    query=prompt.query,
                    headers=channel.with_priority(prompt.headers, WARM_PRIORITY),
                    credential=channel.gateway_key or prompt.caller.credential,
                    body=body,
                    egress=self._backend.egress,
                ) as upstream:
                    await self._read(channel, budget, upstream)
            if self._reply.usage and self._backend.hosting.has_replicas:
                self._reply.usage = replica.with_count(self._reply.usage, prompt.api.path)
        except (aiohttp.ClientError, OSError, Refusal) as error:
            # A live upstream may have counted it. Charging for a dead one would drain the budgets.
            if not self._status:
                self._backend.is_answering = False
                if isinstance(error, NEVER_ARRIVED) or not was_answering:
                    budget.owed = NOTHING
        except asyncio.CancelledError:
            self._was_cancelled = True
            raise
        finally:
            if usage := self._reply.usage:
                self._settle(channel, budget, usage, started)

    def verify(self, why_not_sent: str) -> None:
        backend, warm, now = self._backend, self._warm, self._services.clock()
        warmer, reported = backend.warmer, self._reply.usage
        if self._started is None:
            if not self._was_handed_over:
                warmer.unsent(warm, now, why_not_sent)
            return
        was_paused = warmer.paused(now, warm.lane.model)
        if reported is None and self._was_cancelled:
            warmer.cancelled(warm, now)
            verdict = "cancelled"
        elif reported is None and self._status == 429:
            warmer.unsent(warm, now)
            verdict = "failed"
        else:
            verdict = warmer.warmed(warm, self.usage, self._started, now)
        if not warm.continues:  # A refill in steps is one warm.
            backend.tally.warm_ended(warm.kind, verdict)
        log.info(
            "warm",
            upstream=backend.config.name,
            tenant=warm.lane.tenant,
            key=self._prompt.caller.key or None,
            model=self._booked[0],
            kind=warm.kind,
            verdict=verdict,
            status=self._status,
            input_tokens=reported and reported.input_tokens,
            read_tokens=reported and reported.read_tokens,
            write_tokens=reported and reported.write_tokens,
            long_write_tokens=reported and reported.long_write_tokens,
            output_tokens=reported and reported.output_tokens,
            cost_usd=self._booked[1],
        )
        if not was_paused and (reason := warmer.paused(now, warm.lane.model)):
            log.warning("refreshes_paused", upstream=backend.config.name, reason=reason)

    async def _read(
        self, channel: Channel, budget: ReservationGuard, upstream: aiohttp.ClientResponse
    ) -> None:
        self._status = status = upstream.status
        self._backend.is_answering = True
        channel.learn_limits(upstream.headers, budget.reservation)
        answer = await whole_body(upstream)
        if status < 300:
            self._status = status = status_in(answer) or status
        if status < 300:
            self._prompt.api.read_reply(answer, self._reply)
        else:
            budget.owed = ONE_REQUEST
            wait = wait_asked(upstream.headers, answer)
            self._backend.note_refusal(channel, status, wait, "warm", for_rate=True)

    def _settle(self, channel: Channel, budget: ReservationGuard, usage: Usage, started: float) -> None:
        warm = self._warm
        request = Request(warm.lane, warm.chain, warm.tokens, len(warm.chain), None)
        settled = channel.price(
            usage, started, request, warm=warm.kind, reply=self._reply, key=self._prompt.caller.key
        )
        channel.longest_warm_output = max(channel.longest_warm_output, usage.output_tokens)
        self._booked = channel.tally.labels[2], settled.cost_usd
        budget.owed = channel.used(usage, channel.lane.terms.warm_output_tokens, settled.cost)
        self._backend.book(channel, settled)

    def _seconds_left(self) -> float:
        """Until a refresh would be too late. It may have waited, and others may have missed meanwhile."""
        warm, warmer, now = self._warm, self._backend.warmer, self._services.clock()
        if warm.kind == "refill":
            return math.inf
        warmer.waited(warm, now)
        if warmer.paused(now, warm.lane.model):
            raise _NotSent("paused")
        if (left := warm.last_used + timing(warm.lane.terms.lifetime).latest - now) <= 0:
            raise _NotSent("too_late")
        return left

    def _check_still_wanted(self) -> None:
        if not self._backend.warmer.is_current(self._warm):
            raise _NotSent("superseded")
        if not self._backend.may_warm:
            raise _NotSent("demand_first")
