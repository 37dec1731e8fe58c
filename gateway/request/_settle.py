"""The settle phase: replace the estimate with real usage, and give back all that the attempt took."""

from msgspec.structs import replace

from gateway.budgets.reservation import Costs
from gateway.request._attempt import Attempt
from gateway.request._explain import explain
from policies.events import Usage
from policies.routing._steps import without_steps


def settle(attempt: Attempt) -> None:
    if attempt.job:
        attempt.reply.usage = None
    prepared, usage = attempt.prepared, attempt.reply.usage
    exchange, backend, channel, request = (
        prepared.exchange,
        prepared.backend,
        prepared.channel,
        prepared.request,
    )
    backend.cold_bursts.written(attempt)
    if not attempt.is_admitted:
        return
    with attempt.budget as budget, attempt.slot as slot:
        backend.wake_queues()  # They run later, and find the room given back here.
        slot.usage = usage
        if usage and slot.stepped_tokens:
            attempt.reply.usage = usage = without_steps(usage, slot.stepped_tokens)
        miss = explain(attempt, usage)
        if exchange.reading.background:
            attempt.streamed_tokens = None  # The job goes on, and is booked when it is fetched.
        if usage is None:
            # Not refused, and not lost before the upstream answered: it is probably on the bill.
            if budget.owed is budget.reservation.costs and (attempt.status or not attempt.reply.failed):
                _book_estimate(attempt)
                if attempt.streamed_tokens is not None:
                    _book_cut_stream(attempt, attempt.streamed_tokens)
            return
        usage.stop = attempt.reply.stop
        usage.output_tokens = max(usage.output_tokens, attempt.streamed_tokens or 0)
        warmable = not channel.unsafe_field(exchange.reading) and not (request and request.protected)
        settled = channel.price(
            usage, attempt.started, request, warmable=warmable, reply=attempt.reply, key=exchange.caller.key
        )
        settled = replace(settled, miss=miss)
        budget.owed = channel.used(usage, exchange.reading.max_output, settled.cost)
        exchange.outcome.settled, exchange.outcome.usage = settled, usage
        backend.book(channel, settled)


def _book_estimate(attempt: Attempt) -> None:
    channel, exchange = attempt.prepared.channel, attempt.prepared.exchange
    if (usd := likely_usd(attempt)) is not None:
        usd, at = (attempt.job.estimated_usd, attempt.job.made) if attempt.job else (usd, None)
        exchange.outcome.estimated_usd = (exchange.outcome.estimated_usd or 0.0) + usd
        channel.billing.book_estimate(channel.tally.labels, exchange.caller.key, "real", usd, at)


def _book_cut_stream(attempt: Attempt, output_tokens: int) -> None:
    """The provider has read the prompt and generated this much, whatever it did not get to report."""
    backend, channel, budget = attempt.prepared.backend, attempt.prepared.channel, attempt.budget
    assert attempt.outlook
    tokens = attempt.outlook.forecast.likely_input(attempt.outlook.sizes)
    usage = Usage(tokens, output_tokens, min(tokens, attempt.expected_read))
    cost = usage.cost(channel.lane.terms)
    used = channel.used(usage, attempt.prepared.exchange.reading.max_output, cost)
    budget.owed = Costs(*map(max, budget.owed, used))
    channel.tally.count_estimate(usage, cost)
    if backend.hosting.is_billed:
        backend.ledgers.add(channel.lane.scope, cost * channel.lane.weight, 0)


def likely_usd(attempt: Attempt) -> float | None:
    """Not the worst case that it reserved. None if the model has no price."""
    channel, reading = attempt.prepared.channel, attempt.prepared.exchange.reading
    assert attempt.outlook
    forecast, sizes = attempt.outlook.forecast, attempt.outlook.sizes
    output = forecast.cautious_output(sizes)
    if attempt.streamed_tokens is not None:
        output = max(output, attempt.streamed_tokens)
    if reading.max_output is not None:
        output = min(output, reading.max_output)
    tokens = forecast.likely_input(sizes)
    usage = Usage(tokens, output, min(tokens, attempt.expected_read))
    rates = channel.billing.rates(usage, attempt.reply)
    return round(rates.usd(usage, channel.lane.terms), 9) if rates else None
