"""Chooses each request's markers, and estimates what its client's own would have cost."""

from bisect import bisect
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Literal, get_args

from msgspec import Struct

from policies.cache._markers._account import Account
from policies.cache._markers._history import Entries, History, Path, Track, alive, compact
from policies.cache._markers._odds import Bet, Kind
from policies.events import CacheTerms, Lane, Request, Usage

Mode = Literal["keep", "add", "manage"]
MODES: tuple[Mode, ...] = get_args(Mode)

MOST_ACCOUNTS = 1024
LOOK_BACK = 20
_MOST_ENTRIES = 12
_REMEMBERED_TTLS = 48
"""So that a conversation that resumes after a long break is not taken for a one-off."""
_SENT_BEFORE, _SHARED_START, _FIRST_TURN, _NEXT_TURN, _FORK = range(5)


class Rules(Struct, frozen=True):
    """What an upstream allows for one model."""

    terms: CacheTerms
    """Of its usual tier."""
    slots: int = 4
    moves_tiers: bool = True
    """Whether a span can be given either lifetime. If not, all stay on the tier of `terms`."""
    anywhere: bool = False
    """Every prefix up to the last marker is stored, as in a trace of blocks, which shows no messages."""
    least_tokens: int = 0


class Placement(Struct, gc=False):
    markers: Sequence[int]
    """Prefix lengths in links, ascending."""
    long_links: int
    """Markers up to here ask for the long tier."""
    is_applied: bool
    """False while placing has been losing money. The request then goes as it came."""
    account: Account
    track: Track
    found: tuple[Entries, Entries]
    """Ours and theirs, as they were before it."""
    our_spans: tuple[float, float, float]
    their_spans: tuple[float, float, float]
    """The shares of the prompt that are read, on the long tier, and stored, each from its start."""


class Placer:
    """One upstream's. Its driver calls `place`, then `settled` or `failed`, and `warmed` for each warm."""

    def __init__(self) -> None:
        self._history = History()
        self._accounts: OrderedDict[tuple[str, str, CacheTerms], Account] = OrderedDict()

    def fallen_back(self) -> Iterator[tuple[str, str]]:
        """Each tenant and model whose requests go as they came, since placing lost money."""
        return (key[:2] for key, account in self._accounts.items() if account.has_fallen_back)

    def place(
        self, request: Request, rules: Rules, now: float, *, can_refresh: bool, head: int = 0
    ) -> Placement:
        """`request` has its client's markers, and `long_links` says how far those ask for the long tier.

        `head` is the links of its tools and system prompt, if that is known.
        """
        terms, tokens, length = rules.terms, request.tokens, len(request.chain)
        account = self._account(request, terms, now)
        chain = compact(request.chain)
        path = self._history.path(chain)
        ours = alive(path, now, ours=True, anywhere=rules.anywhere)
        theirs = alive(path, now, ours=False, anywhere=rules.anywhere)
        live = max(ours, default=0)
        until = now + max(terms.long_ttl or 0, _REMEMBERED_TTLS * terms.lifetime)
        track = Track(chain, now, until, _turns(request, path), {}, {}, _branches(request, path, rules))
        track.bets = _bets(request, rules, path, track, live)
        depth = _depth(account, track.bets, rules, live)

        lifetimes = account.lifetimes[bool(request.subagent)]
        long = max([0] + [links for links, entry in ours.items() if entry[1]]) if rules.moves_tiers else 0
        may_be_long = rules.moves_tiers and terms.long_ttl is not None
        held = _learn_from(path, request, rules, account, now)
        own = _own_markers(request, rules)
        asked = request.long_links > 0 and request.long_links >= _last(request.markers, length)
        # No entry changes its tier for free, so a conversation moves up only when it is cold anyway.
        can_move = may_be_long and (live <= long or live < request.opening or track.turns == 1)
        # The odds are of a read within the short lifetime, so they say nothing against an hour.
        reach = length if may_be_long and _is_slow_turn(request, rules, path, now) else depth
        if can_move and lifetimes.favour_long(terms, now, asked=asked, can_refresh=can_refresh):
            long = depth = reach = max(reach, _last(own, length) if asked else 0)
        track.tokens = tokens[reach - 1] if reach else 0
        if may_be_long:
            lifetimes.wrote(terms, max(0, track.tokens - held))
        track.is_shortened = long < min(depth, request.long_links)

        markers = _markers(request, rules, (depth, live, long), [head, *track.branches])
        their_read = _found(theirs, own, rules)
        track.ours = _after(ours, markers, live, long, terms, now)
        track.theirs = _after(theirs, own, their_read, request.long_links, terms, now)
        self._history.add(track, path)
        account.watch(track, lifetimes if may_be_long else None)
        return Placement(
            markers,
            long,
            not account.has_fallen_back,
            account,
            track,
            (ours, theirs),
            _shares(tokens, live, long, depth),
            _shares(tokens, their_read, request.long_links, _last(own, length)),
        )

    def failed(self, placement: Placement) -> None:
        """It stored nothing, and its retry is no sign that prompts like it are read again."""
        track = placement.track
        track.ours, track.theirs = placement.found
        track.bets, track.tokens = [], 0

    def settled(self, placement: Placement, usage: Usage, cost: float, credit: float) -> float:
        """Returns what its markers saved, leaving out the `credit` that warms have for this request."""
        account, track, total = placement.account, placement.track, usage.input_tokens
        terms, ours, theirs = account.terms, placement.our_spans, placement.their_spans
        judged_at = track.at + terms.lifetime
        if ours[1] > theirs[1]:
            judged_at = track.at + (terms.long_ttl or 0)
            account.bought_long(total)
        if usage.read_tokens is None or not total:
            return 0.0
        if not placement.is_applied:
            would_cost = total * _price(terms, ours[0] * account.trust, *ours[1:])
            if not track.is_shortened:  # That pays only with refreshes, which are not being sent.
                account.book(cost - would_cost, cost, judged_at)
            return 0.0
        read = usage.read_tokens / total
        account.saw_read(usage.read_tokens, ours[0] * total)
        if (ours[1:], credit) == (theirs[1:], 0) and ours[0] == theirs[0]:
            saving = 0.0
        else:
            # What the provider lost, or had from others, would have been the same with the client's markers.
            their_read = min(read, theirs[0]) if 2 * read < ours[0] else theirs[0] + read - ours[0]
            their_read = min(max(0.0, their_read), theirs[2])
            stored = (usage.read_tokens + (usage.write_tokens or 0)) / total
            their_stored = stored if ours[2] == theirs[2] and usage.write_tokens is not None else theirs[2]
            saving = total * _price(terms, their_read, theirs[1], their_stored) - cost - credit
        # Refreshes stand in for a long tier that was taken away, so they are on this account.
        account.book(saving + credit * track.is_shortened, cost, judged_at)
        return saving

    def warmed(self, lane: Lane, chain: Sequence[int], cost: float, at: float) -> None:
        """A warm was answered, so its prefix is cached."""
        path = self._history.path(compact(chain)) if self._accounts else []
        if not path or path[-1][2] < len(chain):
            return
        track, _, links = path[-1]
        terms = lane.terms
        entry = at + terms.lifetime, terms.ttl == terms.long_ttl
        track.ours[links] = max(entry, track.ours.get(links, entry))
        if track.is_shortened and (account := self._accounts.get((lane.tenant, lane.model, terms))):
            account.book(-cost, 0.0, at + terms.lifetime)

    def _account(self, request: Request, terms: CacheTerms, now: float) -> Account:
        key = request.lane.tenant, request.lane.model, terms
        if (account := self._accounts.get(key)) is None:
            account = self._accounts[key] = Account(terms, now)
            if len(self._accounts) > MOST_ACCOUNTS:
                self._accounts.popitem(last=False)
        self._accounts.move_to_end(key)
        account.advance(now)
        return account


def _last(markers: Sequence[int] | None, length: int) -> int:
    return length if markers is None else markers[-1] if markers else 0


def _own_markers(request: Request, rules: Rules) -> Sequence[int]:
    markers = [len(request.chain)] if request.markers is None else request.markers
    return [links for links in markers if request.tokens[links - 1] >= rules.least_tokens]


def _turns(request: Request, path: Path) -> int:
    """Which request of its conversation this is."""
    return path[-1][0].turns + 1 if path and path[-1][2] >= request.opening else 1


def _is_slow_turn(request: Request, rules: Rules, path: Path, now: float) -> bool:
    """Whether it goes on from a request that only the long tier would still hold."""
    if not path or request.tokens[-1] < rules.least_tokens:
        return False
    last, _, seen = path[-1]
    goes_on = seen >= request.opening and seen + rules.anywhere >= len(last.chain)
    return goes_on and rules.terms.lifetime <= now - last.at < (rules.terms.long_ttl or 0)


def _branches(request: Request, path: Path, rules: Rules) -> list[int]:
    """The first and the last point on its way at which prompts have parted."""
    points = set()
    for track, _, end in path:
        for links in (*track.branches, end) if end < len(track.chain) else track.branches:
            if links <= end and request.tokens[links - 1] >= rules.least_tokens:
                points.add(links)
    return sorted(points) if len(points) < 3 else [min(points), max(points)]


def _bets(request: Request, rules: Rules, path: Path, track: Track, live: int) -> list[Bet]:
    """Cuts what is not cached into spans that are likely to be read again together or not at all."""
    tokens, length, ttl = request.tokens, len(request.chain), rules.terms.lifetime
    last, _, seen = path[-1] if path else (track, 0, 0)
    turns = bisect((2, 3, 5, 9), track.turns)
    pause = bisect((ttl / 10, ttl / 3, ttl), track.at - last.at)
    size = max(0, (tokens[-1] - (tokens[seen - 1] if seen else 0)).bit_length() - 9)
    ends: list[tuple[int, Kind]] = [(seen, (_SENT_BEFORE, turns, pause))]
    if track.turns == 1:
        if not rules.anywhere:
            ends.append((request.opening - 1, (_SHARED_START, bool(seen), size // 2)))
        ends.append((length, (_FIRST_TURN, length > request.opening, size)))
    else:
        # In a trace of blocks the last one is partial, so the next turn differs in it.
        family = _NEXT_TURN if seen + rules.anywhere >= len(last.chain) else _FORK
        ends.append((length, (family, turns, size // 2, pause)))
    bets, first_token = [], tokens[live - 1] if live else 0
    for end, kind in ends:
        if end > live and tokens[end - 1] > first_token and tokens[end - 1] >= rules.least_tokens:
            bets.append(Bet(kind, end, first_token, tokens[end - 1]))
            first_token = tokens[end - 1]
    return bets


def _depth(account: Account, bets: list[Bet], rules: Rules, live: int) -> int:
    """How many links are best stored."""
    terms = rules.terms
    depth, best, read = live, 0.0, 0.0
    for bet in bets:
        read += (bet.last_token - bet.first_token) * account.odds.chance(bet.kind)
        written = bet.last_token - bets[0].first_token
        gain = read * (terms.write_price - terms.read_price) - written * (terms.write_price - 1)
        if gain >= best:
            depth, best = bet.end, gain
    return depth


def _learn_from(path: Path, request: Request, rules: Rules, account: Account, now: float) -> int:
    """Tells earlier requests that they were read. Returns the tokens that the long tier would have held."""
    terms, tokens = rules.terms, request.tokens
    held = 0
    for track, _, end in path:
        pause = now - track.at
        for bet in track.bets if pause < terms.lifetime else ():
            bet.met(end, tokens[end - 1], rules.anywhere)
        reused = min(track.tokens, tokens[end - 1]) - held
        if reused > 0 and pause < (terms.long_ttl or 0):
            held += reused
            if pause >= terms.lifetime:
                account.lifetimes[bool(request.subagent)].returned(terms, reused, pause)
        track.is_followed |= end >= request.opening
    return held


def _markers(request: Request, rules: Rules, needed: tuple[int, ...], branches: list[int]) -> list[int]:
    """A marker before the last costs nothing, so spare slots go to where a prompt may yet part."""
    spare = () if rules.anywhere else (*reversed(branches), *(request.markers or ())[:1], request.opening - 1)
    points = [
        links
        for links in dict.fromkeys((*needed, *spare))
        if 0 < links <= needed[0] and request.tokens[links - 1] >= rules.least_tokens
    ]
    return sorted(points[: rules.slots])


def _found(entries: Entries, markers: Sequence[int], rules: Rules) -> int:
    """The longest entry that one of these markers looks back to."""
    if rules.anywhere:
        return min(max(entries, default=0), _last(markers, 0))
    for links in sorted(entries, reverse=True):
        for at in markers:
            if 0 <= at - links < LOOK_BACK:
                return links
    return 0


def _after(
    entries: Entries, markers: Sequence[int], read: int, long: int, terms: CacheTerms, now: float
) -> Entries:
    """The entries once a request has read one, and renewed or written those at its markers."""
    after = dict(entries)
    was_long = read in entries and entries[read][1]
    for links in filter(None, (read, *markers)):
        is_long = entries[links][1] if links in entries else links <= long and (links > read or was_long)
        after[links] = now + ((is_long and terms.long_ttl) or terms.lifetime), is_long
    if len(after) > _MOST_ENTRIES:
        for links in sorted(after, key=after.__getitem__):
            if links not in markers:
                del after[links]
                if len(after) == _MOST_ENTRIES:
                    break
    return after


def _shares(tokens: Sequence[int], read: int, long: int, stored: int) -> tuple[float, float, float]:
    total = tokens[-1] or 1
    return (
        tokens[read - 1] / total if read else 0.0,
        tokens[long - 1] / total if long else 0.0,
        tokens[stored - 1] / total if stored else 0.0,
    )


def _price(terms: CacheTerms, read: float, long: float, stored: float) -> float:
    """Of the average token."""
    stored = max(read, stored)
    long = min(max(read, long), stored)
    written = (long - read) * terms.long_write_price + (stored - long) * terms.write_price
    return read * terms.read_price + written + 1 - stored
