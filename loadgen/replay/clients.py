"""Sends a request and gets its events. aiohttp does it at rates that the official SDK cannot reach."""

import json
from collections.abc import AsyncGenerator
from typing import Protocol

import aiohttp

from loadgen.replay.bodies import PATHS, Json, Outgoing

MAX_EVENT_BYTES = 8 << 20


class Failed(Exception):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Sender(Protocol):
    def events(self, request: Outgoing) -> AsyncGenerator[Json, None]:
        """Each event of a stream, or else the whole reply. Raises `Failed`."""

    async def aclose(self) -> None: ...


def credentials(key: str | None, api: str) -> dict[str, str]:
    if not key:
        return {}
    return {"x-api-key": key} if api == "messages" else {"Authorization": f"Bearer {key}"}


class AiohttpSender:
    def __init__(self, url: str, key: str | None) -> None:
        self._url = url
        self._key = key
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
            timeout=aiohttp.ClientTimeout(),
            headers={"content-type": "application/json"},
            read_bufsize=MAX_EVENT_BYTES,
        )

    async def events(self, request: Outgoing) -> AsyncGenerator[Json, None]:
        try:
            async with self._session.post(
                f"{self._url}/v1{PATHS[request.api]}",
                data=aiohttp.BytesPayload(request.body, content_type="application/json"),
                headers=request.headers | credentials(self._key, request.api),
                allow_redirects=False,
            ) as response:
                if response.status != 200:
                    is_json = response.content_type == "application/json"
                    raise refusal(response.status, await response.json() if is_json else None)
                if not request.stream:
                    yield json.loads(await response.read())
                    return
                async for line in response.content:
                    if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                        yield json.loads(data)
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, ValueError) as error:
            raise breakdown(error) from error

    async def aclose(self) -> None:
        await self._session.close()


def refusal(status: int, body: object) -> Failed:
    match body:
        case {"error": {"message": str(message)}} | {"message": str(message)}:
            return Failed(f"HTTP {status}: {message}", status)
    return Failed(f"HTTP {status}", status)


def breakdown(error: BaseException) -> Failed:
    return Failed(f"{type(error).__name__}: {error}")
