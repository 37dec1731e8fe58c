"""Hashes each part of a prompt alone, which shows what changed where a running hash shows only where."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

from msgspec import Raw, Struct
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest as digest

from gateway.apis._escapes import Text
from policies.cache._causes import Outline

_MOST_LINKS = 20_000
"""Comparing longer outlines would stall other requests."""
_SAMPLED_AMONG_LINKS = 32
_MOST_SAMPLED_LINKS = 4
_SHORTEST_SAMPLED_BYTES = 1024
_SAMPLES = 8
_WINDOW_BYTES = 160
_SAMPLE_BYTES = 48


class Parts(Struct):
    """Slices of the body, which keep all of it in memory until `outline` or `release` is called."""

    links: list[Text | list[Text]] = []
    tool_ends: list[int] = []
    """Where each tool's slices end among those of the first link."""
    settings: dict[str, Raw | bytes] = {}
    head: int | None = None
    opening: int = 0
    first_message: int = 1
    first_system_block: int = 1
    hashed: Outline | None = None

    def outline(self, like: Outline | None = None, common: int = 0) -> Outline | None:
        """The first `common` links are those of `like`, so a turn hashes only what it adds."""
        if 0 < len(self.links) <= _MOST_LINKS:
            self.hashed = self._hash(like, common if like else 0)
        self.release()
        return self.hashed

    def release(self) -> None:
        self.links, self.settings = [], {}

    def __reduce__(self) -> tuple[Callable[[Outline | None], "Parts"], tuple[Outline | None]]:
        """Another process gets the hashes, and not a second copy of the body."""
        return _already_hashed, (self.outline(),)

    def _hash(self, like: Outline | None, common: int) -> Outline:
        added = [digest(_whole(link) if type(link) is list else link) for link in self.links[common:]]  # type: ignore[arg-type]
        digests = like.digests[:common] + array("Q", added) if like else array("Q", added)
        head = len(self.links) if self.head is None else self.head
        numbers = self.first_message, self.first_system_block
        # The earlier opening may have had more links than this one has.
        samples = {index: each for index, each in like.samples.items() if index < common} if like else {}
        if like and common >= (self.opening or head):
            return Outline(digests, like.tools, like.settings, head, samples, *numbers)
        tools = like.tools if like and common else self._tool_digests()
        samples |= self._samples(common, head)
        return Outline(digests, tools, _digests(self.settings), head, samples, *numbers)

    def _tool_digests(self) -> Sequence[int]:
        slices = self.links[0]
        if not isinstance(slices, list):
            return ()
        return array(
            "Q", [digest(_whole(slices[start:end])) for start, end in pairwise([0, *self.tool_ends])]
        )

    def _samples(self, first: int, head: int) -> dict[int, Sequence[int]]:
        indices = range(max(first, bool(self.tool_ends)), min(self.opening or head, _SAMPLED_AMONG_LINKS))
        texts = {index: _whole(self.links[index]) for index in indices}
        long = [index for index, text in texts.items() if len(text) >= _SHORTEST_SAMPLED_BYTES]
        longest = sorted(long, key=lambda index: -len(texts[index]))[:_MOST_SAMPLED_LINKS]
        return {index: _samples_of(memoryview(texts[index])) for index in longest}


def with_settings(outline: Outline, settings: Mapping[str, bytes]) -> Outline:
    return replace(outline, settings={**outline.settings, **_digests(settings)})


def _digests(settings: Mapping[str, Raw | bytes]) -> dict[str, int]:
    return {name: digest(value) for name, value in settings.items() if value}


def _already_hashed(outline: Outline | None) -> Parts:
    return Parts(hashed=outline)


def _whole(link: Text | list[Text]) -> Text:
    if not isinstance(link, list):
        return link
    return link[0] if len(link) == 1 else b"".join(link)


def _samples_of(text: memoryview) -> Sequence[int]:
    """Each starts where its window's bytes sort highest, so a small shift of the text seldom changes it."""
    samples, step = array("Q"), len(text) // _SAMPLES
    for middle in range(step // 2, step * _SAMPLES, step):
        start = max(0, middle - _WINDOW_BYTES // 2)
        window = bytes(text[start : start + _WINDOW_BYTES])
        highest = b"%c" % max(window)
        start += window.index(highest + max(window.split(highest)[1:]))
        samples.append(digest(text[start : start + _SAMPLE_BYTES]))
    return samples
