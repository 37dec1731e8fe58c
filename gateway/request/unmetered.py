"""Routes that use no budget: the list of models, and counting tokens."""

import asyncio
import contextlib
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec
from aiohttp import web

from gateway.apis import CHAT, COUNT_INPUT_TOKENS, MESSAGES, RESPONSES, splice
from gateway.callers import Caller
from gateway.errors import Refusal, forget_frames
from gateway.request import replies
from gateway.request._intake import Intake
from gateway.request._long_reply import FITS_A_SOCKET_BYTES, LONGEST_HELD_BYTES, held_part, no_room
from gateway.request._rewrite import with_key_for, with_model
from gateway.request.exchange import Bodies, Outcome, listed_query
from gateway.upstream._send import send, upstream_failure
from gateway.upstream.backend import Backend, matches

MODELS_PATH = "/v1/models"
_PATIENCE_SECONDS = 30
_LISTING_SECONDS = 5


class _Listing(msgspec.Struct):
    data: list[dict[str, Any]]


@dataclass(slots=True)
class _Asker:
    """A request, and where the replies that it holds are counted."""

    request: web.BaseRequest
    bodies: Bodies
    outcome: Outcome
    is_translated: bool = False


def dialect_of(request: web.BaseRequest) -> str:
    is_anthropic = "anthropic-version" in request.headers or request.path.startswith(MESSAGES.path)
    return "anthropic" if is_anthropic else "openai"


async def count_tokens(gateway: Intake, request: web.BaseRequest, outcome: Outcome) -> web.Response:
    caller = gateway.authenticate(request, outcome)
    body = await gateway.bodies.read(request, outcome, gateway.services.config.http)
    sideline, tenant = gateway.services.sideline, caller.tenant.name
    api = RESPONSES if request.path == COUNT_INPUT_TOKENS.path else MESSAGES
    reading, _ = await sideline.run(tenant, len(body), api.read, body)
    backend = gateway.backends_for(caller, api, reading.model)[0]
    if home := await gateway.home_for(caller, api, reading, body):
        if not (home.takes_client_key or home.backend is backend):
            caller = Caller(caller.tenant, caller.scope)
        backend = home.backend
    model = backend.config.name_for(reading.model)
    if model != reading.model:
        body, _ = await gateway.services.sideline.run(caller.tenant.name, len(body), with_model, body, model)
    channel = backend.channel(caller, api, model, "")
    channel.check_media(reading)
    del reading  # Its chain is not counted against the cap.
    if changes := channel.controls(priority=None):
        body, _ = await sideline.run(tenant, len(body), splice.edit, body, changes)
    asker, base_url = _Asker(request, gateway.bodies, outcome), home.url if home else None
    response = await _pass(backend, asker, caller, request.path, listed_query(request), body, base_url)
    return await _delivered(gateway, asker, response)


async def models(gateway: Intake, request: web.BaseRequest, outcome: Outcome) -> web.Response:
    asker = _Asker(request, gateway.bodies, outcome)
    response = await _models(gateway, asker, gateway.authenticate(request, outcome))
    return await _delivered(gateway, asker, response)


async def _delivered(gateway: Intake, asker: _Asker, response: web.Response) -> web.Response:
    """The server would write a long reply once it is no longer counted, and wait for ever on its client."""
    if (response.content_length or 0) <= FITS_A_SOCKET_BYTES:
        return response
    request, services = asker.request, gateway.services
    response.headers["x-request-id"] = asker.outcome.request_id
    try:
        with services.watchdog.patience(services.config.http.client_stall_seconds):
            await response.prepare(request)
            await response.write_eof()
    except (aiohttp.ClientError, OSError) as error:
        forget_frames(error)
        if request.transport:
            request.transport.abort()
    else:
        asker.outcome.status = response.status
    return response


async def _models(gateway: Intake, asker: _Asker, caller: Caller) -> web.Response:
    request = asker.request
    api = MESSAGES if dialect_of(request) == "anthropic" else CHAT
    if model := request.path.removeprefix(MODELS_PATH).removeprefix("/"):
        if not set(model.split("/")).isdisjoint({"", ".", ".."}) or not set(model).isdisjoint("%\\"):
            raise Refusal(404, "model_not_found", "That is not the name of a model.")
        backend = gateway.backends_for(caller, api, model)[0]
        path = f"{MODELS_PATH}/{backend.config.name_for(model)}"
        return await _pass(backend, asker, caller, path, listed_query(request))
    backends = gateway.upstreams
    only = backends[0].config
    is_plain = len(backends) == 1 and not (only.aliases or (only.translate and api is CHAT))
    if is_plain and backends[0].profile.lists_models and "*" in only.models and "*" in caller.tenant.models:
        return await _pass(backends[0], asker, caller, MODELS_PATH, listed_query(request))
    # The request names no model, so nothing says which provider a client's own key is for.
    keyless = Caller(caller.tenant, caller.scope)
    takers = [
        backend for backend in backends if backend.serves(api) and backend.gateway_key(caller.tenant) is None
    ]
    listings = await asyncio.gather(
        *(_listing(backend, asker, caller if takers == [backend] else keyless) for backend in backends)
    )
    found: dict[str, dict[str, Any]] = {}
    for backend, listing in zip(backends, listings, strict=True):
        for entry in (*({"id": alias} for alias in backend.config.aliases), *listing):
            if backend.offers(entry["id"]) and matches(entry["id"], caller.tenant.models):
                found.setdefault(entry["id"], _in_both_dialects(entry, backend))
    names: list[str | None] = [*found] or [None]
    page = {"object": "list", "has_more": False, "first_id": names[0], "last_id": names[-1]}
    return replies.json_response(page | {"data": list(found.values())})


def _in_both_dialects(entry: dict[str, Any], backend: Backend) -> dict[str, Any]:
    openai = {"object": "model", "created": 0, "owned_by": backend.config.name}
    anthropic = {"type": "model", "display_name": entry["id"], "created_at": "1970-01-01T00:00:00Z"}
    return openai | anthropic | entry


async def _listing(backend: Backend, asker: _Asker, caller: Caller) -> list[dict[str, Any]]:
    """An upstream that does not answer is listed by the exact names configured for it."""
    configured = [{"id": name} for name in backend.config.models if set(name).isdisjoint("*?[")]
    if not backend.profile.lists_models:
        return configured
    with contextlib.suppress(Refusal, msgspec.DecodeError, TimeoutError):
        async with asyncio.timeout(_LISTING_SECONDS):
            response = await _pass(backend, asker, caller, MODELS_PATH, backend.profile.listing_query)
        if response.status == 200 and isinstance(response.body, bytes):
            listed = msgspec.json.decode(response.body, type=_Listing).data
            return [entry for entry in listed if isinstance(entry.get("id"), str)]
    return configured


async def _pass(
    backend: Backend,
    asker: _Asker,
    caller: Caller,
    path: str,
    query: str,
    body: bytes | None = None,
    base_url: str | None = None,
) -> web.Response:
    request = asker.request
    if backend.config.translate and dialect_of(request) == "openai":
        caller = with_key_for(backend, caller)
    credential = backend.gateway_key(caller.tenant) or caller.credential
    repeated, once = backend.egress.request_headers(request.headers)
    try:
        async with (
            asyncio.timeout(_PATIENCE_SECONDS),
            await send(
                backend.services.session,
                backend.profile,
                base_url or backend.any_replica().url,
                path,
                query=query,
                headers={**backend.profile.required_headers, **repeated, **(once if body else {})},
                credential=credential,
                body=body,
                egress=backend.egress,
            ) as upstream,
        ):
            reply = await held_part(upstream, asker)
            if upstream.status < 300 and not upstream.content.at_eof():
                if (upstream.content_length or len(reply)) <= LONGEST_HELD_BYTES:
                    raise no_room()
                raise Refusal(502, "upstream_failed", "The upstream's reply is too long for this route.")
            return replies.passed_on(upstream, reply, credential, backend.egress)
    except (aiohttp.ClientError, OSError) as error:
        raise upstream_failure(error) from None
