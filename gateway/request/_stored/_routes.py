"""Serves the routes of `_table`: chooses the upstream, checks whose the ids are, and records new ones."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import aiohttp
import msgspec
from aiohttp import web

from gateway.apis import CHAT, MESSAGES, RESPONSES, splice
from gateway.apis._stored_ids import file_ids
from gateway.apis.base import ReplyReading
from gateway.apis.event_stream import EventStream, EventTooLong
from gateway.callers import Caller
from gateway.errors import Refusal
from gateway.request._intake import Intake
from gateway.request._long_reply import UsageFinder, held_part
from gateway.request._stored._custody import Home, home_of, is_owned_by
from gateway.request._stored._passage import Passage
from gateway.request._stored._responses import book_job
from gateway.request._stored._table import Route
from gateway.request.exchange import Outcome
from gateway.request.unmetered import dialect_of
from gateway.state._owners import Owner
from gateway.upstream.backend import Backend, matches

_MOST_PAGES = 50
_Object = dict[str, Any]


class _Body(msgspec.Struct):
    model: str | None = None


_BODY = msgspec.json.Decoder(_Body)
_OBJECT = msgspec.json.Decoder(_Object)


def _names_in(body: bytes) -> tuple[str | None, list[str]]:
    """The model and the files."""
    return splice.parse(_BODY, body).model, file_ids(body)


async def serve(
    gateway: Intake, request: web.BaseRequest, route: Route, stored_id: str | None, outcome: Outcome
) -> web.StreamResponse:
    caller = gateway.authenticate(request, outcome)
    backends = _backends_with(gateway, route)
    is_upload = route.takes_uploads and request.method == "POST" and "multipart/" in request.content_type
    body, model, ids = None, None, [stored_id] if stored_id else []
    if request.method == "POST" and not is_upload:
        body = await gateway.bodies.read(request, outcome, gateway.services.config.http) or None
    if body:
        (model, files), _ = await gateway.services.sideline.run(
            caller.tenant.name, len(body), _names_in, body
        )
        ids += files
    if route.role == "model" or (route.name, route.role, request.method) == ("batches", "collection", "POST"):
        model = model if route.role == "model" else None
        _check_authority(caller, route, model)
    else:
        model = None
    owners = await gateway.custody.claim(caller, ids) if ids else {}
    if model:
        backends = [backend for backend in backends if backend.offers(model)]
    home = home_of(caller, owners, backends) or _first_home(backends, request, caller, model)
    visit = _Visit(gateway, caller, home, Passage(request, caller, home, gateway.bodies, outcome))
    if route.role == "collection" and request.method == "GET":
        return await visit.listing()
    owner = owners.get(stored_id or "")
    async with visit.passage.sent(body, is_upload) as upstream:
        if route.role in ("collection", "object") or upstream.status >= 300:
            return await visit.one_object(upstream, is_new=route.role == "collection", is_known=bool(owner))
        if stored_id and owner and owner.job:
            await visit.job(upstream, stored_id, owner)
        else:
            await visit.passage.pass_on(upstream, await upstream.content.readany())
    assert visit.passage.stream is not None
    return visit.passage.stream


def _backends_with(gateway: Intake, route: Route) -> list[Backend]:
    backends = list(gateway.backends.values())
    if route.name == "responses":
        is_alone = len(backends) == 1 and not backends[0].config.apis
        found = [backend for backend in backends if is_alone or backend.serves(RESPONSES)]
        advice = "No upstream serves the Responses API."
    else:
        found = [backend for backend in backends if route.name in backend.config.routes]
        advice = f'To relay it, list it on a provider in the configuration: routes = ["{route.name}"].'
    if not found:
        raise Refusal(404, "unsupported_route", f"This route is not supported by this gateway. {advice}")
    return found


def _check_authority(caller: Caller, route: Route, model: str | None) -> None:
    """These routes run models, and must be no way around what the tenant may use or spend."""
    tenant = caller.tenant
    if model is None and "*" not in tenant.models:
        message = "This key may use only some models, and the gateway cannot see which this request is for."
        raise Refusal(403, "model_not_allowed", message)
    if model is not None and not matches(model, tenant.models):
        raise Refusal(403, "model_not_allowed", f"This key may not use the model {model!r}.")
    is_capped = tenant.daily_usd is not None or tenant.monthly_usd is not None
    if is_capped and not tenant.allow_unpriced and route.name != "moderations":
        message = "This route is not priced, so a tenant with a cap in dollars needs `allow_unpriced` for it."
        raise Refusal(403, "model_not_priced", message)


def _first_home(backends: list[Backend], request: web.BaseRequest, caller: Caller, model: str | None) -> Home:
    is_anthropic = dialect_of(request) == "anthropic"
    apis = (MESSAGES,) if is_anthropic else (CHAT, RESPONSES)
    fitting = [each for each in backends if any(api.name in each.profile.apis for api in apis)]
    if not (fitting := fitting or backends):
        raise Refusal(404, "model_not_found", f"No upstream serves the model {model!r} on this route.")
    # Without a model, nothing says which of several providers a client's own key is for.
    takers = [each for each in fitting if each.gateway_key(caller.tenant) is None]
    return Home(fitting[0], fitting[0].any_replica().url, takes_client_key=bool(model) or len(takers) == 1)


class _Visit:
    """The replies that the gateway has to read."""

    def __init__(self, gateway: Intake, caller: Caller, home: Home, passage: Passage) -> None:
        self._gateway = gateway
        self._custody = gateway.custody
        self._caller = caller
        self._home = home
        self.passage = passage

    async def one_object(
        self, upstream: aiohttp.ClientResponse, is_new: bool, is_known: bool
    ) -> web.Response:
        body, found = await self._read(upstream)
        if found:
            if is_new or is_known:
                await self._record([found.get("id")] * is_new + _files_made_by(found))
            body = msgspec.json.encode(found) if _point_results_here(found) else body
        return self.passage.whole(upstream, body)

    async def listing(self) -> web.Response:
        """Clients take an empty page for the last, so pages with nothing of this tenant's are skipped."""
        request, tenants = self.passage.request, self._gateway.services.config.tenants
        if not tenants and self._home.backend.gateway_key(self._caller.tenant):
            self._gateway.callers.check_host(request.headers)
        cursor: dict[str, str] = {}
        for _ in range(_MOST_PAGES):
            async with self.passage.sent(None, query=cursor) as upstream:
                body, page = await self._read(upstream)
            entries = page.get("data")
            if not isinstance(entries, list) or not entries:
                return self.passage.whole(upstream, body)
            entries = [each for each in entries if isinstance(each, dict) and isinstance(each.get("id"), str)]
            page["data"] = shown = await self._shown(entries, is_shared=len(tenants) > 1)
            if shown or not (cursor := _next_page(page, entries, request)):
                ends = (shown[0]["id"], shown[-1]["id"]) if shown else (None, None)
                page |= {
                    name: end for name, end in zip(("first_id", "last_id"), ends, strict=True) if name in page
                }
                return self.passage.whole(upstream, msgspec.json.encode(page))
        message = f"The next {_MOST_PAGES} pages hold nothing of this tenant's. Ask with a higher `limit`."
        raise Refusal(400, "invalid_request", message)

    async def job(self, upstream: aiohttp.ClientResponse, stored_id: str, owner: Owner) -> None:
        passage, reply = self.passage, ReplyReading()
        if self._home.backend.profile.is_event_stream(upstream.headers):
            events = EventStream(RESPONSES, reply, hide_usage=False)
            events.count_held = functools.partial(passage.bodies.add, passage.outcome)
            try:
                await passage.pass_on(upstream, await upstream.content.readany(), events.feed)
            except EventTooLong:
                raise aiohttp.ClientPayloadError from None
        else:
            body, usage = await held_part(upstream, passage), UsageFinder()
            if upstream.content.at_eof():
                # Booked first, since a client may hang up once it has the body.
                with contextlib.suppress(Refusal):
                    RESPONSES.read_reply(body, reply)
                await self._book(stored_id, owner, reply)
                await passage.pass_on(upstream, body)
                return
            await passage.pass_on(upstream, body, usage.feed)
            usage.read_into(reply, RESPONSES)
        await self._book(stored_id, owner, reply)

    async def _book(self, stored_id: str, owner: Owner, reply: ReplyReading) -> None:
        backend, outcome = self._home.backend, self.passage.outcome
        await book_job(self._custody, stored_id, owner, backend, self._caller, reply, outcome)

    async def _read(self, upstream: aiohttp.ClientResponse) -> tuple[bytes, _Object]:
        body = await held_part(upstream, self.passage)
        if upstream.status >= 300:
            return body, {}
        if not upstream.content.at_eof():
            raise Refusal(
                502, "upstream_failed", "The upstream's reply is too long. Ask with a lower `limit`."
            )
        try:
            return body, splice.parse(_OBJECT, body)
        except Refusal:
            raise Refusal(502, "upstream_failed", "The upstream's reply is not a JSON object.") from None

    async def _shown(self, entries: list[_Object], is_shared: bool) -> list[_Object]:
        """Under a key that tenants share, an id that no gateway has seen may be any of theirs."""
        caller, upstream = self._caller, self._home.backend.config
        is_shared = is_shared and upstream.holds_a_key and upstream.group not in caller.tenant.api_key_envs
        owners = await self._custody.owners_of([each["id"] for each in entries])
        ours = {stored_id for stored_id, owner in owners.items() if is_owned_by(caller, stored_id, owner)}
        shown = [each for each in entries if each["id"] in ours or not (is_shared or each["id"] in owners)]
        await self._record([made for each in shown if each["id"] in ours for made in _files_made_by(each)])
        for each in shown:
            _point_results_here(each)
        return shown

    async def _record(self, ids: Sequence[object]) -> None:
        for stored_id in ids:
            if isinstance(stored_id, str):
                await self._custody.record(stored_id, self._caller, self._home)


def _files_made_by(stored: _Object) -> list[object]:
    """A batch's results, or the file that an upload's parts became."""
    file = stored.get("file")
    return [
        stored.get("output_file_id"),
        stored.get("error_file_id"),
        isinstance(file, dict) and file.get("id"),
    ]


def _point_results_here(batch: _Object) -> bool:
    """Anthropic's SDKs fetch this URL with the client's key, which is the gateway's to see."""
    if not batch.get("results_url"):
        return False
    batch["results_url"] = f"/v1/messages/batches/{batch.get('id')}/results"
    return True


def _next_page(page: _Object, entries: list[_Object], request: web.BaseRequest) -> dict[str, str]:
    if isinstance(token := page.get("next_page"), str):
        return {"page": token}
    if not (page.get("has_more") and entries):
        return {}
    if "before_id" in request.query:
        return {"before_id": entries[0]["id"]}
    return {"after_id" if dialect_of(request) == "anthropic" else "after": entries[-1]["id"]}
