"""The connection to Redis, and the names of the keys kept there."""

import asyncio
import base64
import os
import secrets
from collections.abc import Sequence
from hashlib import blake2b, sha1
from importlib.resources import files
from typing import Any

from cryptography.fernet import Fernet, InvalidToken
from redis import asyncio as redis
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import NoScriptError, RedisClusterException, RedisError

from gateway import config

FORMAT_VERSION = 1
HASH_KEY_ENV = "WARMGATE_HASH_KEY"
FAILURES = (RedisError, RedisClusterException, OSError)


class Script:
    def __init__(self, package: str, name: str) -> None:
        self.source = files(package).joinpath(name).read_text(encoding="utf-8")
        self.digest = sha1(self.source.encode(), usedforsecurity=False).hexdigest()


def _client(settings: config.Redis) -> Any:
    # A script that timed out may have run, so the library must never send it again.
    options: dict[str, Any] = {"retry": Retry(NoBackoff(), 0), "socket_timeout": None}
    if settings.password_env:
        options["password"] = os.environ[settings.password_env]
    if settings.mode == "cluster":
        return redis.RedisCluster.from_url(settings.url, **options)
    if settings.mode == "standalone":
        return redis.Redis.from_url(settings.url, **options)
    parsed: dict[str, Any] = dict(parse_url(settings.url))
    options = parsed | options
    service = options.pop("host")
    options.pop("port", None)
    options["ssl"] = options.pop("connection_class", None) is not None
    sentinels = [(host, int(port)) for host, _, port in (each.rpartition(":") for each in settings.sentinels)]
    # Sentinels are reached with the same TLS settings, and with no password.
    reach = {name: value for name, value in options.items() if name.startswith(("ssl", "retry"))}
    reach["socket_timeout"] = settings.timeout_seconds / 2
    sentinel = redis.Sentinel(sentinels, sentinel_kwargs=reach)
    return sentinel.master_for(service, **options)


class RedisLink:
    """Every call has a short timeout. All keys share one hash tag, so a Cluster keeps them together."""

    def __init__(self, settings: config.Redis) -> None:
        self.settings = settings
        self.gateway_id = secrets.token_hex(6)
        self._client = _client(settings)
        self._direct: Any = None
        self._direct_is_busy = False
        self._prefix = f"{{{settings.namespace}}}:v{FORMAT_VERSION}:"
        given = os.environ.get(HASH_KEY_ENV)
        self._key_is_given = bool(given)
        self._hash_key = blake2b(os.fsencode(given)).digest() if given else secrets.token_bytes(64)

    def name(self, name: str) -> str:
        return self._prefix + name

    def hidden_name(self, kind: str, secret: bytes) -> str:
        return f"{self._prefix}{kind}:{blake2b(secret, key=self._hash_key, digest_size=16).hexdigest()}"

    def seal(self, secret: bytes) -> bytes:
        """Encrypts it for those who have the hash key."""
        return self._cipher().encrypt(secret)

    def unseal(self, sealed: bytes) -> bytes:
        try:
            return self._cipher().decrypt(sealed)
        except InvalidToken:
            raise ValueError("it is damaged, or was sealed with another hash key") from None

    def _cipher(self) -> Fernet:
        key = blake2b(key=self._hash_key, digest_size=32, person=b"seal").digest()
        return Fernet(base64.urlsafe_b64encode(key))

    async def agree_on_hash_key(self) -> None:
        if not self._key_is_given:
            self._hash_key = await self.first_value("hash-key", self._hash_key)

    async def first_value(self, name: str, ours: bytes) -> bytes:
        """The value that the first gateway to ask proposed."""
        await self.call("SET", self.name(name), ours, "NX")
        return await self.call("GET", self.name(name)) or ours

    async def call(self, *command: str | bytes | int) -> Any:
        async with asyncio.timeout(self.settings.timeout_seconds):
            return await self._client.execute_command(*command)

    async def run(self, script: Script, keys: Sequence[str], argument: bytes | str) -> Any:
        call = self.call if self._direct_is_busy or self.settings.mode == "cluster" else self._call_directly
        try:
            return await call("EVALSHA", script.digest, len(keys), *keys, argument)
        except NoScriptError:
            return await self.call("EVAL", script.source, len(keys), *keys, argument)

    async def reconnect(self) -> None:
        """A new client also finds a new primary or a new slot map."""
        stale, self._client, self._direct = self._client, _client(self.settings), None
        await stale.aclose()

    async def close(self) -> None:
        await self._client.aclose()

    async def _call_directly(self, *command: str | bytes | int) -> Any:
        """On one connection that is kept: the client's pooling and retry layers cost more than the call."""
        self._direct_is_busy = True
        try:
            async with asyncio.timeout(self.settings.timeout_seconds):
                if self._direct is None:
                    self._direct = await self._client.connection_pool.get_connection()
                connection = self._direct
                await connection.send_packed_command(connection.pack_command(*command), check_health=False)
                return await connection.read_response()
        finally:
            self._direct_is_busy = False
