"""Compares two prompts by their hashes: how much they would have shared, and the first part that differs."""

from collections.abc import Sequence
from itertools import compress, count
from operator import ne

from policies.cache._causes import Cause, Kinship, Outline, Sighting, model_change

MOSTLY = 0.5
_SEARCHED_LINKS = 16
Change = tuple[Cause, str]


def compare(earlier: Sighting, request: Sighting, common: int, *, was_continuing: bool) -> Kinship | None:
    """None if the two are unrelated. `was_continuing`: the earlier one itself went on from another."""
    if common == len(earlier.chain):
        return Kinship(earlier, common)
    is_one_text = earlier.outline is not None and not earlier.outline.first_message
    if is_one_text and 0 < common == len(earlier.chain) - 1 and request.tokens[-1] > earlier.tokens[-1]:
        return Kinship(earlier, common)  # Its last KiB was partial, and so differs now that it has grown.
    asks_another_question = request.opening <= common == len(request.chain) - 1 == len(earlier.chain) - 1
    if common == len(request.chain) or asks_another_question:
        return Kinship(earlier, common, request.share_through(common))
    if earlier.outline and request.outline:
        reach, change = _Parts(earlier, earlier.outline, request, request.outline).compare(common)
    else:
        reach, change = _compare_chains(earlier, request, common, was_continuing)
    if not reach:
        return None
    whole = int(reach)
    share = request.share_through(whole)
    if reach > whole:
        share += (reach - whole) * (request.share_through(whole + 1) - share)
    cause, where = change or (None, "")
    return Kinship(earlier, common, share, cause, where)


def _same_session(earlier: Sighting, request: Sighting) -> bool:
    return request.session is not None and request.session == earlier.session


def _is_shorter(earlier: Sighting, request: Sighting) -> bool:
    """A window that slides along a conversation keeps about its size, and is no compaction."""
    fewer = len(earlier.chain) - len(request.chain)
    return fewer >= 0 and _history_size(request) < _history_size(earlier) * (0.9 if fewer else MOSTLY)


def _history_size(request: Sighting) -> int:
    head = request.outline.head if request.outline else 0
    return request.tokens[-1] - (request.tokens[head - 1] if head else 0)


def _compare_chains(
    earlier: Sighting, request: Sighting, common: int, was_continuing: bool
) -> tuple[float, Change | None]:
    """Running hashes show where two prompts part, and nothing of what follows."""
    reach = min(len(earlier.chain), len(request.chain))
    # The last block of a hash trace may be partial, so it differs once the prompt has grown.
    if common >= len(earlier.chain) - 1:
        return common, None
    if _same_session(earlier, request) and len(earlier.chain) > earlier.opening:
        if common < request.opening:
            grew = len(request.chain) > len(earlier.chain)
            return (reach, ("unexplained", "its opening changed")) if grew else (common, None)
        if _is_shorter(earlier, request):
            return len(request.chain), ("compacted", "")
    elif not was_continuing or earlier.share_through(common) < MOSTLY or _is_shorter(earlier, request):
        return common, None
    return reach, ("history_changed", "")


class _Parts:
    """Two prompts whose parts were each hashed alone. A reach is a count of the later one's links."""

    def __init__(self, earlier: Sighting, old: Outline, request: Sighting, new: Outline) -> None:
        self._earlier, self._old, self._request, self._new = earlier, old, request, new
        self._old_history = before = old.digests[old.head :]
        self._new_history = now = new.digests[new.head :]
        self._same = next(compress(count(), map(ne, before, now)), min(len(before), len(now)))
        """Leading links of the history that are the same, whatever comes before it."""

    def compare(self, common: int) -> tuple[float, Change | None]:
        reach, in_history = self._conversation() or self._template()
        request = self._request
        if reach <= common:
            size = request.tokens[common - 1] if common else 0
            worth_naming = in_history is None and request.share_through(common) >= MOSTLY
            return (common if worth_naming or size >= request.terms.min_tokens else 0), None
        change = self._head_change(reach) or in_history
        if change is None and request.place != self._earlier.place:
            change = "moved", "it was cached under another key"
        return reach, change or ("unexplained", "")

    def _conversation(self) -> tuple[float, Change | None] | None:
        """None unless the request is a later turn of the earlier one's conversation."""
        earlier, request, head, same = self._earlier, self._request, self._new.head, self._same
        old, new = self._old_history, self._new_history
        has_turns = len(request.chain) > request.opening
        if same and same == min(len(old), len(new)):
            # Many unrelated requests ask the same short question of different documents.
            return (head + same, None) if has_turns or _same_session(earlier, request) else None
        opens_alike = same >= request.opening - head > 0
        if earlier.session and request.session and not _same_session(earlier, request):
            return (head + same, None) if opens_alike and has_turns else None
        had_turns = len(earlier.chain) > earlier.opening
        in_session = _same_session(earlier, request) and self._head_likeness() >= MOSTLY
        is_known = opens_alike or (in_session and (had_turns or has_turns))
        if not (is_known or (has_turns and self._kept_share() >= MOSTLY)):
            return None
        kept = self._kept()
        is_a_branch = not kept and same > request.opening - head + 1
        if had_turns and _is_shorter(earlier, request) and not is_a_branch and same < len(old) - 1:
            return len(request.chain), ("compacted", f"{_count(len(old), 'message')} became {len(new):,}")
        if not kept and len(new) <= len(old):
            return head + same, None
        dropped = old.index(new[same]) - same if kept and new[same] in old[same:] else 0
        where = f"{self._name(same)} was {'dropped' if dropped else 'rewritten'}"
        return head + (kept or len(old)), ("history_changed", where)

    def _kept(self) -> int:
        """Links through the last one that both histories hold, past the point where they part."""
        old, new = self._old_history[self._same :], self._new_history[self._same :]
        for links in range(len(new), max(0, len(new) - _SEARCHED_LINKS), -1):
            # A message such as "Go on" may be in both, and one more time in the later.
            if (digest := new[links - 1]) in old and new[:links].count(digest) <= old.count(digest):
                return self._same + links
        return 0 if set(old).isdisjoint(new) else self._same + min(len(old), len(new))

    def _kept_share(self) -> float:
        """How much of the earlier history is still there, judged by links spread along it."""
        tokens, old, now = self._earlier.tokens, self._old.digests, set(self._new_history)
        kept = whole = 0
        for index in range(self._old.head, len(old), len(self._old_history) // _SEARCHED_LINKS + 1):
            whole += (size := tokens[index] - (tokens[index - 1] if index else 0))
            kept += size * (old[index] in now)
        return kept / (whole or 1)

    def _template(self) -> tuple[float, Change | None]:
        """What two conversations would have shared: their openings, as far as those are mostly alike."""
        request, new = self._request, self._new
        known = self._known()
        reach, alike = 0.0, 0.0
        for index in range(request.opening):
            likeness = self._likeness(index, known)
            alike += likeness * _share_of(request, index)
            ends_the_head = index + 1 == new.head
            if (likeness >= MOSTLY or ends_the_head) and alike >= MOSTLY * request.share_through(index + 1):
                reach = index + 1
                if index >= new.head and likeness < 1:
                    # A question that ends a long text is new, so the shared part stops short of it.
                    samples = new.samples[index]
                    last = max(n for n, each in enumerate(samples, 1) if each in known)
                    reach = index + last / len(samples)
        if alike < MOSTLY and alike * request.tokens[-1] < request.terms.min_tokens:
            return 0, None
        if reach <= new.head + self._same:
            return reach, None
        return reach, ("history_changed", f"{self._name(0)} changed")

    def _known(self) -> set[int]:
        old = self._old
        return {*old.digests[: self._earlier.opening], *old.tools}.union(*old.samples.values())

    def _likeness(self, index: int, known: set[int]) -> float:
        new = self._new
        if new.digests[index] in known:
            return 1.0
        pieces = new.tools if new.tools and index == 0 else new.samples.get(index, ())
        return sum(piece in known for piece in pieces) / max(len(pieces), 1)

    def _head_likeness(self) -> float:
        request, head, known = self._request, self._new.head, self._known()
        alike = sum(self._likeness(index, known) * _share_of(request, index) for index in range(head))
        return alike / (request.share_through(head) or 1) if head else float(not self._old.head)

    def _head_change(self, reach: float) -> Change | None:
        old, new = self._old, self._new
        if self._request.model != self._earlier.model:
            return "model_changed", model_change(self._earlier, self._request)
        if list(old.tools) != list(new.tools):
            return "tools_changed", _tools_change(old.tools, new.tools)
        if names := sorted({name for name, _ in old.settings.items() ^ new.settings.items()}):
            return "settings_changed", f"{' and '.join(f'`{name}`' for name in names)} changed"
        first = bool(new.tools)
        before, now = list(old.digests[first : old.head]), list(new.digests[first : new.head])
        if before == now or (reach < new.head and before[: int(reach) - first] == now[: int(reach) - first]):
            return None
        same = next((n for n, pair in enumerate(zip(before, now, strict=False)) if pair[0] != pair[1]), None)
        if same is None:
            return "system_changed", f"{_count(len(before), 'system block')} became {len(now):,}"
        return "system_changed", f"system block {same + new.first_system_block:,} changed"

    def _name(self, index_in_history: int) -> str:
        """The first user message has a link for each of its blocks, and each later message has one."""
        if not self._new.first_message:
            return f"KiB {index_in_history + 1:,} of the prompt"
        past_opening = self._new.head + index_in_history + 1 - self._request.opening
        return f"message {self._new.first_message + max(0, past_opening):,}"


def _share_of(request: Sighting, index: int) -> float:
    return request.share_through(index + 1) - request.share_through(index)


def _tools_change(old: Sequence[int], new: Sequence[int]) -> str:
    if sorted(old) == sorted(new):
        return f"the same {len(new):,} tools in another order"
    if len(old) != len(new):
        return f"{_count(len(old), 'tool')} became {len(new):,}"
    number = next(n for n, (one, other) in enumerate(zip(old, new, strict=True), 1) if one != other)
    return f"tool {number:,} of {len(new):,} changed"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
