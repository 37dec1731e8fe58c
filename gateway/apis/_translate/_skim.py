"""Reads only what routing needs of a Chat body. Hashing a prompt is wasted if it is then translated."""

from msgspec.json import Decoder

from gateway.apis import splice
from gateway.apis.base import Reading
from gateway.apis.chat import Chat, CompletionBody

_BODY = Decoder(CompletionBody, strict=False)


class Skim(Reading):
    """It says nothing of the prompt, so no request may be sent on the strength of it."""


class _Skimming(Chat):
    def _read(self, body: bytes, scope: bytes) -> Reading:
        fields = splice.parse(_BODY, body)
        reading = Skim(fields.model or "", 0)
        fields.describe_output(reading)
        return reading


skim = _Skimming().read
