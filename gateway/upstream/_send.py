"""The only way out to an upstream: for requests, warms, probes and unmetered routes alike."""

import asyncio
import contextlib
from collections.abc import AsyncIterable, Mapping

import aiohttp
from aiohttp.abc import AbstractStreamWriter
from multidict import CIMultiDict

from gateway.apis._translate import UnreadableReply
from gateway.config import holds_a_version
from gateway.errors import Refusal
from gateway.upstream._egress import DIRECT, Egress
from gateway.upstream._logins._login import Login, LoginExpired
from gateway.upstream.profiles.profile import Profile

LARGEST_REPLY_BYTES = 256 << 20
_SHORTEST_KEY = 8
_JSON = "application/json"
_PIECE_BYTES = 1 << 20
_NO_SUCH_ROUTE = (403, 404, 405)
"""Amazon's API Gateway gives the first."""
NEVER_ARRIVED = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ClientHttpProxyError)


class ReplyTooLarge(aiohttp.ClientPayloadError):
    pass


class _InPieces(aiohttp.BytesPayload):
    """Written at once, a large body would be copied whole, and encrypted without a break."""

    async def write_with_length(self, writer: AbstractStreamWriter, content_length: int | None) -> None:
        body = memoryview(self._value)
        for start in range(0, len(body), _PIECE_BYTES):
            await writer.write(body[start : start + _PIECE_BYTES])
            await asyncio.sleep(0)


async def send(
    session: aiohttp.ClientSession,
    profile: Profile,
    base_url: str,
    path: str,
    *,
    credential: Mapping[str, str],
    query: str = "",
    headers: Mapping[str, str] = {},
    body: bytes | None = None,
    timeout: aiohttp.ClientTimeout | None = None,
    egress: Egress = DIRECT,
    method: str | None = None,
    upload: AsyncIterable[bytes] | None = None,
) -> aiohttp.ClientResponse:
    """By default a POST of JSON, or a GET if there is no body. The caller releases the reply."""
    rest = path, query, credential, headers, body, timeout, egress, method, upload
    reply = await _send_to(session, profile, egress.found_urls.get(base_url, base_url), *rest)
    if base_url in egress.found_urls or not holds_a_version(base_url):
        return reply
    # The URL alone cannot say whether the routes are at a path like /v2/team, or under its /v1.
    url, under_v1 = base_url, f"{base_url.removesuffix('/v1')}/v1"
    is_another = profile.url(under_v1, path, "") != profile.url(base_url, path, "")
    if reply.status in _NO_SUCH_ROUTE and is_another and upload is None:
        with contextlib.ExitStack() as unused:
            unused.callback(reply.release)
            second = await _send_to(session, profile, under_v1, *rest)
            if second.status in _NO_SUCH_ROUTE:
                unused.pop_all()
                second.release()
            else:
                url, reply = under_v1, second
    if is_another and body is not None and reply.status < 300:
        egress.found_urls[base_url] = url
    return reply


async def _send_to(
    session: aiohttp.ClientSession,
    profile: Profile,
    base_url: str,
    path: str,
    query: str,
    credential: Mapping[str, str],
    headers: Mapping[str, str],
    body: bytes | None,
    timeout: aiohttp.ClientTimeout | None,
    egress: Egress,
    method: str | None,
    upload: AsyncIterable[bytes] | None,
) -> aiohttp.ClientResponse:
    """One HTTP request."""
    method = method or ("GET" if body is None else "POST")
    # The library would make this same kind of copy, and find this kind of payload, only more slowly.
    sent, payload = CIMultiDict(headers), None
    if egress.set_headers:
        sent.update(egress.set_headers)
    url, body = profile.on_the_wire(base_url, path, query, sent, body)
    if body is not None:
        sent["Content-Type"] = _JSON
        payload = (_InPieces if len(body) > _PIECE_BYTES else aiohttp.BytesPayload)(body, content_type=_JSON)
    try:
        # Last, since a signature covers all the rest.
        sent.update(await profile.authorization(credential, method, url, sent, body))
        return await session.request(
            method,
            url,
            data=upload or payload,
            headers=sent,
            timeout=timeout or session.timeout,
            proxy=egress.proxy_for(base_url),
            # A redirect would carry the key and the prompt to an address that nobody configured.
            allow_redirects=False,
        )
    except aiohttp.ClientError as error:
        egress.report(url, error)
        raise


async def whole_body(upstream: aiohttp.ClientResponse) -> bytes:
    content = upstream.content
    chunks, size = [], 0
    while not content.at_eof():
        chunks.append(await content.readany())
        size += len(chunks[-1])
        if size > LARGEST_REPLY_BYTES:
            raise ReplyTooLarge
    return b"".join(chunks)


def without_keys(body: bytes, credential: Mapping[str, str]) -> bytes:
    """Some upstreams quote the key that they refused, and it may be the gateway's own."""
    for value in credential.secrets if isinstance(credential, Login) else credential.values():
        if len(key := value.rpartition(" ")[2]) >= _SHORTEST_KEY:
            body = body.replace(key.encode(errors="replace"), b"[redacted]")
    return body


def upstream_failure(error: BaseException) -> Refusal:
    """Names the cause without the address, which is the operator's business."""
    if isinstance(error, TimeoutError):
        return Refusal(504, "upstream_timeout", "The upstream did not answer in time.")
    if isinstance(error, LoginExpired):
        return Refusal(502, "upstream_unreachable", "The gateway could not renew its cloud credential.")
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return Refusal(502, "upstream_unreachable", "The upstream's TLS certificate is not trusted.")
    if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ClientHttpProxyError):
        return Refusal(502, "upstream_unreachable", "The upstream could not be reached.")
    if isinstance(error, UnreadableReply):
        return Refusal(
            502, "upstream_failed", "The upstream's reply is not a Messages reply of a usual size."
        )
    return Refusal(
        502, "upstream_failed", "The upstream closed the connection before its reply was complete."
    )
