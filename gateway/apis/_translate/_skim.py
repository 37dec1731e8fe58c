"""Reads only what routing needs of a Chat body. Hashing a prompt is wasted if it is then translated."""

from msgspec import Raw
from msgspec.json import Decoder, encode

from gateway.apis import splice
from gateway.apis._parts import Parts
from gateway.apis.base import Reading
from gateway.apis.chat import Chat, CompletionBody

MEMBERS = Decoder(dict[str, Raw])
_BODY = Decoder(CompletionBody, strict=False)
_MOST_KEPT_MEMBERS = 100
"""They save the translator a parse, and the memory cap does not count them."""


class Skim(Reading):
    """It says nothing of the prompt, so no request may be sent on the strength of it."""


class _Skimming(Chat):
    def _read(self, body: bytes, scope: bytes) -> Reading:
        members = splice.parse(MEMBERS, body)
        wanted = {name: members[name] for name in CompletionBody.__struct_fields__ if name in members}
        fields = splice.parse(_BODY, encode(wanted))
        parts = Parts(members=members) if len(members) <= _MOST_KEPT_MEMBERS else None
        reading = Skim(fields.model or "", 0, parts=parts)
        fields.describe_output(reading)
        return reading


skim = _Skimming().read
