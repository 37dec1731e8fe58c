"""A request in the terms of one upstream: under its name for the model, and in the API that it speaks."""

import dataclasses
from fnmatch import fnmatchcase

import msgspec
from msgspec.structs import replace

from gateway.apis import CHAT, MESSAGES, splice
from gateway.apis._translate import Skim, Target, to_messages
from gateway.apis.base import Api, Reading
from gateway.callers import Caller, keys_in
from gateway.request.exchange import Exchange
from gateway.upstream.backend import Backend

_WORKSPACE_HEADER = "anthropic-workspace-id"


async def rewritten(exchange: Exchange, backend: Backend) -> Exchange:
    """The client's own exchange if nothing differs. Its body never changes, so a fallback starts afresh."""
    upstream, caller = backend.config, exchange.caller
    model, scope = upstream.name_for(exchange.reading.model), caller.scope.encode()
    run, tenant, size = backend.services.sideline.run, caller.tenant.name, len(exchange.body)
    api = exchange.api
    if upstream.translate and api is CHAT:
        like = next((rule.like for rule in upstream.model if fnmatchcase(model, rule.match)), None)
        target = Target(model, like, upstream.default_max_tokens)
        (body, reading), seconds = await run(tenant, size, to_messages, exchange.body, target, scope)
        api, caller = MESSAGES, with_key_for(backend, caller)
    elif model != exchange.reading.model:
        (body, reading), seconds = await run(tenant, size, _renamed, exchange.body, model, api, scope)
    else:
        if type(exchange.reading) is Skim:
            exchange.reading, exchange.reading_seconds = await run(
                tenant, size, api.read, exchange.body, scope
            )
        return exchange
    return dataclasses.replace(
        exchange,
        api=api,
        caller=caller,
        body=body,
        reading=reading,
        reading_seconds=seconds,
        original=exchange,
    )


def with_key_for(backend: Backend, caller: Caller) -> Caller:
    """An OpenAI client sends its own key as a bearer token, which Anthropic takes for an OAuth one."""
    if not caller.credential or caller.is_oauth:
        return caller
    workspace = {name: value for name, value in caller.credential.items() if name == _WORKSPACE_HEADER}
    return replace(caller, credential=backend.profile.key_headers(keys_in(caller.credential)[0]) | workspace)


def with_model(body: bytes, model: str) -> bytes:
    return splice.edit(body, {"model": msgspec.json.encode(model)})


def _renamed(body: bytes, model: str, api: Api, scope: bytes) -> tuple[bytes, Reading]:
    """It is read again, so that a model's aliases and its own name share their prefixes."""
    body = with_model(body, model)
    return body, api.read(body, scope)
