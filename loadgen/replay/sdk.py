"""Sends through the official `openai` SDK, as most clients do."""

from collections.abc import AsyncGenerator
from typing import Any

import openai

from loadgen.replay.bodies import PATHS, Json, Outgoing
from loadgen.replay.clients import breakdown, credentials, refusal


class SdkSender:
    """Bodies go as bytes: the SDK's typed methods take milliseconds to walk a long conversation."""

    def __init__(self, url: str, key: str | None) -> None:
        self._key = key
        http = openai.DefaultAsyncHttpxClient(trust_env=False, follow_redirects=False)
        self._client = openai.AsyncOpenAI(
            base_url=f"{url}/v1", api_key="unused", max_retries=0, timeout=None, http_client=http
        )

    async def events(self, request: Outgoing) -> AsyncGenerator[Json, None]:
        # The SDK would fill these from the environment. A request with no credential must have none.
        unset = dict.fromkeys(("Authorization", "OpenAI-Organization", "OpenAI-Project"), openai.Omit())
        try:
            reply: Any = await self._client.post(
                PATHS[request.api],
                cast_to=object,
                content=request.body,
                options={"headers": {**unset, **request.headers, **credentials(self._key, request.api)}},
                stream=request.stream,
                stream_cls=openai.AsyncStream[object],
            )
            if not request.stream:
                yield reply
                return
            async with reply:
                async for event in reply:
                    yield event
        except openai.APIStatusError as error:
            raise refusal(error.status_code, error.body) from error
        except Exception as error:  # A stream that breaks raises its transport's own errors.
            raise breakdown(error.__cause__ or error) from error

    async def aclose(self) -> None:
        await self._client.close()
