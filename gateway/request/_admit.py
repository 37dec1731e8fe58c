"""The admit phase: wait for room in every budget, then for a turn on a replica."""

from collections.abc import Collection
from functools import partial

from gateway.budgets._guard import ReservationGuard
from gateway.budgets.reservation import Budget, Costs, Reservation
from gateway.errors import Refusal
from gateway.request._attempt import Attempt
from gateway.request._turn import standing_of, wait_for_turn
from gateway.upstream.queue import Spill
from policies.limits.admission import SMALL, Ticket, size_class


async def admit(attempt: Attempt, avoid: Collection[str], spill: Spill | None = None) -> None:
    """`avoid` has the replicas that this request has failed on, or that lack the state that it names."""
    await Application(attempt, avoid).wait(spill)


class Application:
    """An attempt as its queue sees it."""

    __slots__ = ("_attempt", "_avoid", "_home", "_outlook", "ticket")

    def __init__(self, attempt: Attempt, avoid: Collection[str]) -> None:
        self._attempt = attempt
        self._avoid = avoid
        self._home: str | None = None

    async def wait(self, spill: Spill | None = None) -> None:
        attempt, prepared = self._attempt, self._attempt.prepared
        exchange, backend, request = prepared.exchange, prepared.backend, prepared.request
        prepared.channel.billing.check(exchange.reading.model, backend.config.name)
        clock, pool = backend.services.clock, backend.fleet.pool
        if len(pool.replicas) > 1 and backend.peers and request:
            urls = [replica.url for replica in pool.replicas]
            is_known = partial(pool.sharing.knows_turn, request) if pool.sharing else None
            self._home = await backend.peers.home(request, urls, is_known)
        arrived = clock()
        attempt.outlook = self._outlook = outlook = prepared.channel.forecasts.of(
            exchange.reading, exchange.body
        )
        try:
            if not outlook.forecast.is_sure:
                await self._take_turn(arrived)
            self.ticket = self._ticket(arrived)
            if request and backend.services.config.queue.hold_cold_bursts:
                await backend.cold_bursts.wait_for_writer(request, attempt)
            await prepared.channel.queue.admit(self, exchange.deadline, spill)
            if attempt.slot.must_wait:
                await wait_for_turn(attempt)
        finally:
            exchange.outcome.waited += clock.real_seconds(clock() - arrived)

    async def _take_turn(self, arrived: float) -> None:
        prepared, outlook, doubts = self._attempt.prepared, self._outlook, self._doubts()
        if outlook.must_wait(doubts):
            why = "requests of unknown size go a few at a time until one is answered"
            async with prepared.channel.queue.holding_back(
                self._ticket(arrived), prepared.exchange.deadline, why
            ):
                while outlook.must_wait(doubts):
                    await outlook.another_ends()
        outlook.go_ahead(self._revise)

    def reservation(self) -> Reservation:
        prepared = self._attempt.prepared
        channel, services = prepared.channel, prepared.backend.services
        counts_money = (
            channel.billing.is_capped
            or channel.billing.history
            or prepared.exchange.caller.tenant.daily_spend
        )
        may_be_cut = prepared.reading.stream and channel.api.dialect == "openai"  # Its usage comes last.
        if prepared.request and (counts_money or may_be_cut or not channel.facts.reads_use_quota):
            cached = prepared.backend.warmer.cached_tokens(prepared.request, services.clock())
            self._outlook.cached_share = cached / prepared.request.tokens[-1]
        costs, budgets = self._costs(), channel.budgets
        if prepared.has_own_limits:
            budgets = channel.tenant_budgets + channel.quota.configured
        for budget in budgets:
            if budget.unit == "tokens" and costs.tokens > budget.limit.amount:
                self._refuse_if_it_never_fits(budget)
        return services.budgets.reservation(budgets, costs, "real")

    def admitted(self, reservation: Reservation) -> None:
        attempt, prepared = self._attempt, self._attempt.prepared
        backend = prepared.backend
        attempt.budget = ReservationGuard(reservation, backend.services.clock)
        try:
            attempt.slot = backend.fleet.lease(
                prepared.request, self.ticket.tokens, self._home, self._avoid, standing_of(attempt)
            )
        except BaseException:
            with attempt.budget:
                raise
        attempt.is_admitted = True

    def _ticket(self, now: float) -> Ticket:
        exchange, channel = self._attempt.prepared.exchange, self._attempt.prepared.channel
        tokens, tenant = self._outlook.forecast.likely_input(self._outlook.sizes), exchange.caller.tenant
        size = size_class(tokens, channel.quota.token_limit) if channel.quota.token_limit else SMALL
        return Ticket(tenant.name, exchange.hints.priority, tokens, size, now, tenant.weight)

    def _costs(self) -> Costs:
        prepared, forecast, sizes = self._attempt.prepared, self._outlook.forecast, self._outlook.sizes
        tokens, reading = forecast.cautious_input(sizes), prepared.exchange.reading
        self._attempt.expected_read = cached = forecast.read(tokens, self._outlook.cached_share)
        return prepared.channel.estimate(
            tokens,
            cached,
            reading.max_output,
            reading.service_tier,
            reading.speed,
            forecast.cautious_output(sizes),
        )

    def _revise(self) -> None:
        if self._attempt.is_admitted:
            self._attempt.budget.reservation.raise_to(self._costs())

    def _doubts(self) -> list[tuple[int, int]]:
        """Each token limit, with how much more of it this request could use than it would reserve."""
        channel, cap = self._attempt.prepared.channel, self._attempt.prepared.exchange.reading.max_output
        forecast, sizes, held = self._outlook.forecast, self._outlook.sizes, self._costs()
        worst = channel.estimate(forecast.worst_input(sizes), 0, cap, usual=forecast.worst_output(sizes))
        return [
            (budget.limit.amount, worst[budget.position] - held[budget.position])
            for budget in channel.budgets
            if budget.unit in ("tokens", "output_tokens")
        ]

    def _refuse_if_it_never_fits(self, budget: Budget) -> None:
        """One that may fit is sent once the whole limit is free, and the upstream decides."""
        channel, reading = self._attempt.prepared.channel, self._attempt.prepared.exchange.reading
        if not channel.facts.reads_use_quota and len(reading.chain) > reading.opening:
            return  # Its history may be cached, and exempt, without this gateway having seen it.
        forecast, sizes = self._outlook.forecast, self._outlook.sizes

        def counted(tokens: int) -> int:
            return channel.counted(tokens, int(tokens * self._outlook.cached_share), 0, reading.max_output)

        if counted(forecast.least_input(sizes)) > budget.limit.amount:
            likely = counted(forecast.likely_input(sizes))
            message = f"This request counts as about {likely} tokens, which is over {budget.describe()}."
            raise Refusal(413, "request_too_large", message)
