"""The relay phase: send a request upstream and pass its reply on, reading its usage on the way."""

import contextlib
import functools
import math
import time

import aiohttp
from aiohttp import web

from gateway.apis._translate import ChatStream, UnreadableReply, chat_error, chat_reply
from gateway.apis.event_stream import EventStream, EventTooLong, NoRoomForEvent
from gateway.budgets._guard import NOTHING, ONE_REQUEST
from gateway.errors import Refusal, forget_frames
from gateway.request import replies
from gateway.request._attempt import Attempt
from gateway.request._explain import began_to_answer, find_earlier
from gateway.request._failover import Failure
from gateway.request._learn import announce
from gateway.request._long_reply import FITS_A_SOCKET_BYTES, UsageFinder, held_part, no_room
from gateway.request._opening import EmptyStream, opening_of
from gateway.request._stored._responses import NewResponse
from gateway.request.exchange import CLIENT_GONE
from gateway.upstream._reply_errors import PASSING, UNKNOWN_FAILURE, status_in, wait_asked
from gateway.upstream._send import NEVER_ARRIVED, send, upstream_failure, without_keys
from gateway.watchdog import Patience

_UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_OPEN_EARLY = ("messages", "responses")
_IDLE_CLOSE_SECONDS = 1.0
_SOCKET_BUFFERS_BYTES = 1 << 20
"""What the two connections come to hold for a client that does not keep up."""


class _ErrorUnder200(Exception):
    """Carries the status that it stands for, and its body."""


class Relay:
    """One attempt's reply, on its way to the client.

    Nothing is written before the upstream's first event, so a reply that fails at once can be retried.
    The last bytes wait for `finish`, so a request is settled before its client sees it end.
    """

    __slots__ = (
        "_attempt",
        "_events",
        "_has_begun",
        "_last_bytes",
        "_stored",
        "_was_answering",
        "_writing",
        "response",
    )

    def __init__(self, attempt: Attempt, stored: NewResponse | None = None) -> None:
        self._attempt = attempt
        self._stored = stored
        self._events: EventStream | None = None
        self._was_answering = False
        self._has_begun = False
        """Whether the client may have been sent part of the reply."""
        self._writing = False
        """Whether a failure now is the client's, rather than the upstream's."""
        self._last_bytes: bytes | None = None
        self.response: web.StreamResponse | None = None

    async def run(self) -> Failure | None:
        """None when `response` is the client's answer, whatever its status."""
        prepared = self._attempt.prepared
        services = prepared.backend.services
        prepared.exchange.outcome.attempts += 1
        try:
            with services.watchdog.patience(services.config.http.upstream_stall_seconds) as patience:
                upstream = await self.send()
                try:
                    if upstream.status >= 300:
                        return self._refused(
                            upstream, upstream.status, await held_part(upstream, prepared.exchange)
                        )
                    if prepared.channel.profile.is_event_stream(upstream.headers) or (
                        prepared.exchange.reading.stream and "Content-Type" not in upstream.headers
                    ):
                        await self.pass_stream(upstream, patience)
                    else:
                        await self.pass_whole(upstream, patience)
                    if self._stored:
                        await self._stored.ended()
                except _ErrorUnder200 as error:
                    return self._refused(upstream, *error.args)
                except BaseException:
                    outlook, reply = self._attempt.outlook, self._attempt.reply
                    if outlook and not (reply.ended and reply.usage):
                        outlook.is_partial = True
                    raise
                finally:
                    # This closes the connection unless the reply was read to its end.
                    upstream.release()
                    self._note_cut_stream()
                    if self._attempt.reply.error:
                        self._count_as_failed(status_in(self._attempt.reply.error) or UNKNOWN_FAILURE)
        except (aiohttp.ClientError, OSError, EventTooLong, UnreadableReply) as error:
            forget_frames(error)
            if not self._has_begun:
                return self._failed(error)
            await self.break_off(no_room() if isinstance(error, NoRoomForEvent) else upstream_failure(error))
        return None

    async def finish(self) -> web.StreamResponse:
        prepared, response = self._attempt.prepared, self.response
        assert response is not None
        if self._last_bytes is not None:
            services = prepared.backend.services
            try:
                with services.watchdog.patience(services.config.http.client_stall_seconds):
                    await self.write_last_bytes()
            except (aiohttp.ClientError, OSError) as error:
                forget_frames(error)
                await self.break_off(upstream_failure(error))
            else:
                prepared.exchange.outcome.status = response.status
        return response

    async def send(self) -> aiohttp.ClientResponse:
        attempt, prepared = self._attempt, self._attempt.prepared
        exchange, backend, channel = prepared.exchange, prepared.backend, prepared.channel
        attempt.started = backend.services.clock()
        announce(attempt)
        find_earlier(attempt)
        attempt.budget.sending()
        self._was_answering = backend.is_answering
        upstream = await send(
            backend.services.session,
            channel.profile,
            attempt.slot.replica.url,
            exchange.api.path,
            query=prepared.query,
            headers=prepared.headers,
            credential=prepared.credential,
            body=prepared.body,
            egress=backend.egress,
        )
        attempt.status, backend.is_answering = upstream.status, True
        if theirs := upstream.headers.get("request-id") or upstream.headers.get("x-request-id"):
            exchange.outcome.request_id = theirs
        if upstream.status < 300 and not channel.answered:
            backend.note_first_answer(channel)
            exchange.outcome.tally = channel.tally
        if not prepared.has_own_limits:
            channel.learn_limits(upstream.headers, attempt.budget.reservation)
        return upstream

    async def pass_whole(self, upstream: aiohttp.ClientResponse, patience: Patience) -> None:
        attempt = self._attempt
        body = await held_part(upstream, attempt.prepared.exchange)
        if self._stored:
            await self._stored.opened(body, is_stream=False)
        if not upstream.content.at_eof():
            self.first_byte()
            if attempt.prepared.exchange.is_translated:
                raise UnreadableReply
            await self._pass_in_pieces(upstream, body, patience)
            return
        with contextlib.suppress(Refusal):  # A reply that the gateway cannot read is still the client's.
            attempt.prepared.exchange.api.read_reply(body, attempt.reply)
        if attempt.reply.usage is None:
            self._check_opening(body)
        elif attempt.reply.failed:
            attempt.reply.error = body
        self._complete_usage()
        self.first_byte()
        self.response = self._whole_response(upstream, upstream.status, body)

    def _whole_response(self, upstream: aiohttp.ClientResponse, status: int, body: bytes) -> web.Response:
        attempt, prepared = self._attempt, self._attempt.prepared
        if status >= 300 or attempt.reply.failed:
            # Before any translation, which cuts a long message short.
            body = without_keys(body, prepared.credential)
        response = web.Response(
            status=status, headers=prepared.backend.egress.reply_headers(upstream.headers)
        )
        if prepared.exchange.is_translated:
            usage = attempt.reply.usage
            body = chat_error(body, status) if status >= 300 else chat_reply(body, usage, int(time.time()))
            replies.for_a_chat_client(response, "application/json")
        elif status != upstream.status:
            response.content_type = "application/json"
        response.body = body
        if len(body) > FITS_A_SOCKET_BYTES:
            # Written by `finish` rather than by the server, so that a client that never reads is dropped.
            response.headers["x-request-id"] = prepared.exchange.outcome.request_id
            self._last_bytes = b""
        return response

    def _check_opening(self, data: bytes) -> None:
        """An error that no other try could mend stays as it is, since clients act on some of them."""
        if (status := status_in(data)) is None:
            return
        attempt = self._attempt
        if status in PASSING or attempt.prepared.exchange.is_translated:
            raise _ErrorUnder200(status, data)
        attempt.budget.owed, attempt.reply.failed, attempt.reply.error = ONE_REQUEST, True, data

    def _count_as_failed(self, status: int) -> None:
        attempt, prepared = self._attempt, self._attempt.prepared
        prepared.exchange.outcome.failed_as, prepared.exchange.outcome.error = status, "upstream_error"
        if status in PASSING:
            attempt.slot.failed = status >= 500
            prepared.backend.note_refusal(prepared.channel, status, None, "real", for_rate=True)

    async def _pass_in_pieces(
        self, upstream: aiohttp.ClientResponse, chunk: bytes, patience: Patience
    ) -> None:
        attempt, exchange = self._attempt, self._attempt.prepared.exchange
        limits, usage = attempt.prepared.backend.services.config.http, UsageFinder()
        exchange.bodies.add(exchange.outcome, _SOCKET_BUFFERS_BYTES)
        self.response = response = web.StreamResponse(
            status=upstream.status, headers=attempt.prepared.backend.egress.reply_headers(upstream.headers)
        )
        response.headers["x-request-id"] = exchange.outcome.request_id
        self._has_begun = self._writing = True
        await response.prepare(exchange.request)
        while chunk:
            usage.feed(chunk)
            self._writing, patience.seconds = True, limits.client_stall_seconds
            await response.write(chunk)
            self._writing, patience.seconds = False, limits.upstream_stall_seconds
            chunk = await upstream.content.readany()
        usage.read_into(attempt.reply, exchange.api)
        self._complete_usage()
        self._last_bytes = b""

    async def pass_stream(self, upstream: aiohttp.ClientResponse, patience: Patience) -> None:
        attempt, exchange = self._attempt, self._attempt.prepared.exchange
        read = upstream.content.readany
        chunk, first_event = await opening_of(upstream.content)
        if first_event:
            self._check_opening(first_event)
        # An engine opens a Messages or Responses stream before it has read the prompt.
        is_prefilling = attempt.prepared.backend.hosting.has_replicas and exchange.api.name in _OPEN_EARLY
        self.first_byte(is_prefilled=not is_prefilling)
        if self._stored:
            await self._stored.opened(chunk, is_stream=True)
        headers = attempt.prepared.backend.egress.reply_headers(upstream.headers)
        self.response = response = web.StreamResponse(headers=headers | _UNBUFFERED)
        response.headers.setdefault("Content-Type", "text/event-stream")
        response.headers["x-request-id"] = exchange.outcome.request_id
        hides_usage = (exchange.original or exchange).reading.hides_usage
        if exchange.is_translated:
            self._events = ChatStream(attempt.reply, not hides_usage, int(time.time()))
            replies.for_a_chat_client(response, "text/event-stream")
        else:
            self._events = EventStream(exchange.api, attempt.reply, hides_usage)
        events, limits = self._events, attempt.prepared.backend.services.config.http
        events.count_held = functools.partial(exchange.bodies.add, exchange.outcome)
        upstream_seconds, client_seconds = limits.upstream_stall_seconds, limits.client_stall_seconds
        self._has_begun = self._writing = True
        attempt.prepared.let_go_of_body()
        writer = await response.prepare(exchange.request)
        assert writer
        self._writing = False
        chunked = (
            exchange.request.transport if response.headers.get("Transfer-Encoding") == "chunked" else None
        )
        feed, direct, has_lagged = events.feed, None, False
        while chunk:
            if is_prefilling and b'"delta":' in chunk:
                is_prefilling = False
                attempt.slot.first_byte()
            shown = feed(chunk)
            if shown and direct and not (direct.is_closing() or direct.get_write_buffer_size()):
                # The headers are out and the client keeps up, so the writer has nothing to wait for.
                direct.write(b"%x\r\n%b\r\n" % (len(shown), shown))
            elif shown:
                if not has_lagged and (direct or len(shown) > FITS_A_SOCKET_BYTES):
                    has_lagged = True
                    exchange.bodies.add(exchange.outcome, _SOCKET_BUFFERS_BYTES)
                self._writing, patience.seconds = True, client_seconds
                await writer.write(shown)
                self._writing, direct = False, chunked
            patience.seconds = upstream_seconds
            chunk = await read()
        rest = events.close()
        if not attempt.reply.ended:
            raise aiohttp.ServerDisconnectedError
        self._last_bytes = rest
        self._complete_usage()

    async def write_last_bytes(self) -> None:
        assert self.response is not None and self._last_bytes is not None
        self._writing = True
        await self.response.prepare(self._attempt.prepared.exchange.request)
        await self.response.write_eof(self._last_bytes)

    def first_byte(self, is_prefilled: bool = True) -> None:
        attempt, prepared = self._attempt, self._attempt.prepared
        if is_prefilled:
            attempt.slot.first_byte()
        began_to_answer(attempt)
        prepared.backend.cold_bursts.written(attempt)
        outcome = prepared.exchange.outcome
        outcome.first_byte = time.monotonic() - outcome.arrived
        prepared.channel.tally.count_first_token(outcome.first_byte)

    def lost_connection(self, never_arrived: bool) -> None:
        """A live upstream may have counted the request. Charging for a dead one would drain the budget."""
        attempt = self._attempt
        attempt.slot.failed = attempt.reply.failed = True
        if not attempt.status:
            attempt.prepared.backend.is_answering = False
            if never_arrived or not self._was_answering:
                attempt.budget.owed = NOTHING

    async def break_off(self, failure: Refusal) -> None:
        """Ends a reply that has begun without its last chunk, so that no client takes it for a whole one."""
        exchange = self._attempt.prepared.exchange
        outcome, transport = exchange.outcome, exchange.request.transport
        if self._writing:
            outcome.status = CLIENT_GONE
        else:
            outcome.status, outcome.error = failure.status, failure.code
            self._attempt.slot.failed = failure.code != "overloaded"  # Which is no fault of the replica's.
        if transport is None:
            return
        if self._writing or transport.get_write_buffer_size() > FITS_A_SOCKET_BYTES:
            transport.abort()
            return
        if self.response is not None and self._events and self._events.between_events:
            with contextlib.suppress(ConnectionError):
                await self.response.write(replies.error_event(failure, exchange.client_api.dialect))
        transport.close()

    def _complete_usage(self) -> None:
        """Only at a reply's end, since one that is cut may have its cached count still to come."""
        attempt, prepared = self._attempt, self._attempt.prepared
        if attempt.reply.usage and not attempt.reply.failed and prepared.backend.hosting.has_replicas:
            attempt.reply.usage = attempt.slot.replica.with_count(
                attempt.reply.usage, prepared.exchange.api.path
            )

    def _note_cut_stream(self) -> None:
        reply, was_read = self._attempt.reply, self._last_bytes is not None
        is_counted = reply.ended and not reply.failed and (reply.usage or was_read)
        if self._events and not is_counted:
            self._attempt.streamed_tokens = self._events.streamed_tokens

    def _refused(self, upstream: aiohttp.ClientResponse, status: int, body: bytes) -> Failure | None:
        attempt, prepared = self._attempt, self._attempt.prepared
        profile, attempt.status, attempt.reply.error = prepared.channel.profile, status, b""
        self.response = response = self._whole_response(upstream, status, body)
        if status == 429 and prepared.has_own_limits:
            attempt.budget.owed = NOTHING
            return None  # The client can fall back to the standard speed at once.
        is_final = any(code in body for code in profile.final_errors)
        attempt.budget.owed = NOTHING if is_final else ONE_REQUEST
        attempt.slot.failed = status >= 500
        wait = wait_asked(upstream.headers, body)
        prepared.backend.note_refusal(prepared.channel, status, wait, "real", for_rate=not is_final)
        if prepared.backend.config.keys and (is_final or status in (401, 402)):
            return Failure(response, attempt.slot.replica.url, needs_another_key=True)
        may_pass = status in (profile.retry_statuses if status == upstream.status else PASSING)
        if not may_pass or is_final or upstream.headers.get("x-should-retry") == "false":
            return None
        if wait is not None:
            response.headers.setdefault("Retry-After", str(math.ceil(wait)))
        return Failure(response, attempt.slot.replica.url, wait)

    def _failed(self, error: BaseException) -> Failure:
        attempt, refusal = self._attempt, upstream_failure(error)
        never_arrived = isinstance(error, NEVER_ARRIVED)
        self.lost_connection(never_arrived)
        # An upstream that stalled, or had begun to answer, may be billing for it: once is enough.
        had_begun = attempt.status and not isinstance(error, EmptyStream)
        if had_begun or (isinstance(error, TimeoutError) and not never_arrived):
            raise refusal from None
        response = replies.error_response(refusal, attempt.prepared.exchange.client_api.dialect)
        if not never_arrived and self._met_an_idle_close():
            attempt.slot.failed = False
            if attempt.prepared.backend.config.attempts > 2:  # Which leaves one for another replica.
                return Failure(response, "", code=refusal.code)
        return Failure(response, attempt.slot.replica.url, code=refusal.code)

    def _met_an_idle_close(self) -> bool:
        """Engines close a connection after a few idle seconds, at times just as it is used again."""
        attempt, backend = self._attempt, self._attempt.prepared.backend
        clock = backend.services.clock
        return (
            backend.hosting.has_replicas
            and not attempt.status
            and attempt.prepared.exchange.outcome.attempts == 1
            and clock.real_seconds(clock() - attempt.started) < _IDLE_CLOSE_SECONDS
        )
