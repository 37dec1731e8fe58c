"""The warming core of one upstream pool, driven alike by the gateway and the simulator."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

from msgspec import Struct

from policies._prefix import Prefix
from policies.cache._conversations import ANSWERED, Conversations, is_aside, is_detour
from policies.cache._visit import Visit
from policies.cache.explanations import Explanation, explain
from policies.cache.hot_prefixes import HotPrefixes
from policies.cache.prefixes import PrefixIndex, stored_links
from policies.cache.prompts import PromptStore
from policies.cache.refreshes import REVIEWS_PER_TICK, Refresher, Verdict
from policies.cache.visits import NO_CREDIT, Bookkeeper, Credit, readable_links
from policies.events import CacheTerms, Headroom, Lane, Ledger, PrefixKey, Prompt, Request, Usage, Warm
from policies.warming import DEFAULT_POLICY, make_policy
from policies.warming.base import Policy
from policies.warming.returns import ReturnModels

__all__ = ["Credit", "Explanation", "Settings", "Verdict", "Visit", "Warmer"]

MIN_PROTECTED = 100_000
"""At least this many protected conversations are remembered, however few prefixes are tracked."""

_NO_LANE = Lane("", "", "", "", CacheTerms())
_UNTRACKED = Prefix((0, ""), _NO_LANE, 0, gone=True)
"""Stands in for the conversation of a request from which nothing may be learned or held."""
_TOO_SHORT = Prefix((0, ""), _NO_LANE, 0, gone=True)
"""Stands in for the conversation of a request that looks too short to be cached, at next to no cost."""


class Settings(Struct, frozen=True):
    policy: str = DEFAULT_POLICY
    prompt_bytes: int = 512 * 2**20
    prompt_seconds: float = 24 * 3600.0
    tracked_prefixes: int = 200_000
    fixed_refreshes: int = 3
    spend_share: float = 0.2


class Warmer:
    """Watches one upstream's real requests, and says which prefixes to warm.

    Its driver reports each request with `started` and `finished`. It asks for work with `refreshes` on
    a provider and `hottest` on an engine, sends those warms itself, and reports how each ended. The
    work is done by the parts in `policies.cache`, and this class is the only way in to them.
    """

    def __init__(self, settings: Settings, policy: Policy | None = None) -> None:
        """`policy` stands in for the one that the settings name: the simulator's oracle has no name here."""
        self._settings = settings
        self._models = ReturnModels()
        self._index = PrefixIndex(settings.tracked_prefixes, self._forget)
        self._prompts = PromptStore(settings.prompt_bytes, settings.prompt_seconds)
        self._refresher = Refresher(self._index, self._prompts, policy or self._make_policy(settings))
        self._hot = HotPrefixes(self._index, self._prompts)
        self._books = Bookkeeper(self._prompts, self._models, self._refresher, self._hot)
        self._conversations = Conversations(self._index, self._refresher)
        self._protected: OrderedDict[int, None] = OrderedDict()
        self._visits: set[Visit] = set()

    def configure(self, settings: Settings) -> None:
        if settings != self._settings:
            self._refresher.policy = self._make_policy(settings)
        self._settings = settings
        self._index.capacity = settings.tracked_prefixes
        self._prompts.max_bytes, self._prompts.max_seconds = settings.prompt_bytes, settings.prompt_seconds
        self._prompts.make_room()
        if not self.policy.warms:
            self.unpin_all()
            for prefix in [*self._prompts.holders, *(visit.conversation for visit in self._visits)]:
                self._refresher.stop(prefix, self.policy.refusal)

    @property
    def policy(self) -> Policy:
        return self._refresher.policy

    @property
    def models(self) -> ReturnModels:
        return self._models

    @property
    def prompt_bytes(self) -> int:
        return self._prompts.bytes

    @property
    def tracked(self) -> int:
        return len(self._index.entries)

    def wasted_warms(self, now: float) -> int:
        """Warms known to have gone unused, as of the last tick."""
        return self._refresher.wasted + self._hot.wasted

    def named(self, request: Request) -> Request:
        """The request, with an opening that tells its conversation from others known to open alike."""
        return request if request.run else self._conversations.named(request)

    def cached_tokens(self, request: Request, now: float) -> int:
        """What this request will probably read from the cache."""
        request = self.named(request)
        terms = request.lane.terms
        oldest = now - terms.lifetime
        depth = 0
        for prefix in self._index.shared_along(request.chain, request.opening):
            if prefix.fresh > oldest:
                depth = stored_links(request.markers, prefix.depth)
            elif prefix.long_links:
                depth = max(depth, prefix.lasting_links(now))
        if (conversation := self._index.entries.get(request.conversation)) is not None:
            if conversation.fresh > oldest:
                depth = max(depth, readable_links(conversation, request))
            elif lasting := conversation.lasting_links(now):
                depth = max(depth, min(lasting, readable_links(conversation, request)))
        tokens = request.tokens[depth - 1] if depth else 0
        return tokens if tokens >= terms.min_tokens else 0

    def is_protected(self, request: Request) -> bool:
        return request.protected or request.opening_link in self._protected

    def protect(self, conversation_key: PrefixKey, now: float) -> None:
        """Purges what is held of a conversation, and holds none of it again, under any session id."""
        conversation = self._index.entries.get(conversation_key)
        link = conversation_key[0] if conversation is None or conversation.shared else conversation.origin
        self._hot.pinned.pop(conversation_key, None)
        self._protected[link] = None
        self._protected.move_to_end(link)
        if len(self._protected) > max(MIN_PROTECTED, self._settings.tracked_prefixes):
            self._protected.popitem(last=False)
        for prefix in self._prompts.taken_from(link):
            self._prompts.release(prefix, "its prompt came from a protected conversation")
        for prefix in self._index.ending_at(link):
            self._index.forget(prefix)

    def held_prompts(self) -> Iterator[tuple[PrefixKey, Lane, Prompt, str]]:
        """Each with who sent it, newest first. The caller may wait between one and the next."""
        for prefix in list(reversed(self._prompts.holders)):
            if (held := prefix.held) is not None:
                yield prefix.key, prefix.lane, held.prompt, held.source[1] or ""

    def started(self, request: Request, now: float) -> Visit:
        """A real request is being sent upstream. `finished` must follow, exactly once."""
        key = request.conversation
        if request.protected or key[0] in self._protected:
            self.protect(key, now)
            return self._pass_by(request, now)
        if request.tokens[-1] < request.lane.terms.min_tokens and key not in self._index.entries:
            visit = Visit(request, now, [], _TOO_SHORT, 0)
            self._visits.add(visit)
            return visit
        return self._track(request, now)

    def _pass_by(self, request: Request, now: float) -> Visit:
        """It renews the shared prefixes on its way, and nothing is learned or held of it."""
        for prefix in self._index.shared_along(request.chain, request.opening):
            prefix.protected_request_started(now)
        return Visit(request, now, [], _UNTRACKED, 0)

    def _track(self, request: Request, now: float) -> Visit:
        if not request.run:
            request = self._conversations.set_apart(request)
        elif (main_line := self._index.entries.get(request.conversation)) and is_detour(request, main_line):
            main_line.note_detour(request.chain)
            return self._pass_by(request, now)
        path, conversation = self._index.enter(request, request.conversation)
        visit = Visit(request, now, path, conversation, self._index.splits, conversation.refreshes)
        if request.run:
            visit.is_aside = is_aside(request, conversation)
            for other, why in self._conversations.ended_by(request, conversation):
                self._end(other, why)
        self._visits.add(visit)
        self._books.begin(visit)
        return visit

    def finished(self, visit: Visit, usage: Usage | None, now: float, *, ok: bool) -> Credit:
        request = visit.request
        self._visits.discard(visit)
        if visit.conversation is _TOO_SHORT:
            if not (
                ok and usage and usage.input_tokens >= request.lane.terms.min_tokens
            ) or self.is_protected(request):
                return NO_CREDIT
            visit = self._track(request, visit.at)  # The estimate was too low.
            self._visits.discard(visit)
        conversation = visit.conversation
        if conversation.flying is visit.held:
            conversation.release_in_flight()
        if not ok:
            self._books.undo(visit, self._index.shared_along(request.chain, request.opening))
        if not ok or conversation.gone:
            return NO_CREDIT
        if visit.splits != self._index.splits or (visit.path and visit.path[-1].gone):
            visit.path = self._index.shared_along(request.chain, request.opening)
        credit = self._books.record(visit, usage, now)
        has_reported = conversation.has_reported and conversation.may_be_over and request.hold is None
        if has_reported and self._conversations.parent_is_waiting(request):
            self._end(conversation, ANSWERED)
        return credit

    def refreshes(
        self, now: float, headroom: Callable[[Lane], Headroom], ledger: Callable[[Lane], Ledger]
    ) -> list[Warm]:
        """One tick, on a provider or an engine. Report each warm with `unsent`, `released` or `warmed`."""
        self._prompts.expire(now, REVIEWS_PER_TICK)
        self._hot.sweep(now)
        return self._refresher.due(now, headroom, ledger)

    def next_tick(self) -> float:
        """When `refreshes` next has work. A tick's work is bounded, so this can be in the past after one."""
        return self._refresher.next_tick()

    def is_current(self, warm: Warm) -> bool:
        """Whether a planned warm is still wanted: its prompt is held, and no request has overtaken it."""
        if warm.kind == "refill" and warm.key in self._hot.pinned:
            return self.policy.warms
        prefix = self._index.entries.get(warm.key)
        return (
            prefix is not None
            and (prefix.flying or prefix.held) is not None
            and prefix.asked <= warm.last_used
        )

    def unsent(self, warm: Warm, now: float, why: str = "") -> None:
        if warm.kind == "refresh":
            self._refresher.withdraw(warm, now, why)

    def cancelled(self, warm: Warm, now: float) -> None:
        """A warm was sent, and given up before its reply."""
        self.unsent(warm, now)
        if warm.kind == "refill":
            self._hot.abandon(warm)

    def at_once(self, model: str, now: float) -> int:
        """How many of a model's refreshes may be in flight: a few, until some are seen to read."""
        return self._refresher.at_once(model, now)

    def waited(self, warm: Warm, now: float) -> None:
        """A refresh had to wait for others to be answered."""
        self._refresher.waited(warm, now)

    def released(self, warm: Warm, used_at: float, now: float) -> None:
        """A warm is not sent, because another gateway owns its prefix, and used or warmed it at `used_at`."""
        self.unsent(warm, now)
        if (prefix := self._index.entries.get(warm.key)) is None:
            return
        if prefix.shared:
            prefix.used_elsewhere(used_at)
        elif prefix.asked <= warm.last_used:
            self._books.hand_over(prefix, used_at)

    def moved(self, conversation_key: PrefixKey, used_at: float, now: float) -> int:
        """A conversation's next turn reached another gateway. Returns how many warms that made useful."""
        conversation = self._index.entries.get(conversation_key)
        if conversation is None or conversation.asked >= used_at:
            return 0
        return self._books.hand_over(conversation, used_at)

    def warmed(self, warm: Warm, usage: Usage | None, started_at: float, now: float) -> Verdict:
        """A warm has ended, with no usage if it failed."""
        if warm.kind == "refill":
            return self._hot.verify(warm, usage, started_at)
        return self._refresher.verify(warm, usage, started_at, now)

    def paused(self, now: float, model: str | None = None) -> str | None:
        """Why this model's refreshes are paused, or any model's if none is given."""
        return self._refresher.paused(now, model)

    def can_refresh(self, lane: Lane, now: float) -> bool:
        """Whether refreshes can be counted on to keep this lane's prefixes through a pause."""
        settings, policy = self._settings, self.policy
        is_on = policy.holds_prompts and not policy.disabled_by(
            settings.fixed_refreshes, settings.spend_share
        )
        return is_on and self._refresher.has_room(lane, now)

    def hottest(self, now: float, limit: int) -> list[Warm]:
        return self._hot.hottest(now, limit, self.policy.prices_refills) if self.policy.warms else []

    def pin(self, request: Request, now: float) -> None:
        """Makes a prompt the first to be refilled on an engine, whether or not anyone requests it."""
        if self.policy.warms and not self.is_protected(request):
            self._hot.pin(request, now)

    def unpin_all(self) -> None:
        self._hot.pinned.clear()

    def end_session(self, scope: str, session: str, now: float) -> int:
        """Stops warming a session's conversations, and returns how many it has."""
        conversations = self._index.in_session(scope, session)
        for visit in self._visits:
            if visit.conversation is _TOO_SHORT and (visit.request.lane.scope, visit.request.session) == (
                scope,
                session,
            ):
                visit.conversation = _UNTRACKED
        for conversation in conversations:
            self._end(conversation, "its session has ended")
        return len(conversations)

    def _end(self, conversation: Prefix, why: str) -> None:
        """Stops warming a conversation, until it is requested again."""
        self._books.drop_wait(conversation)
        self._refresher.call_off(conversation, why)
        for prefix in self._prompts.taken_from(conversation.origin):
            if prefix.held is None or prefix.held.source[1] != conversation.key[1]:
                continue
            if prefix.depth >= conversation.depth or not self.policy.outlives_sessions:
                self._prompts.release(prefix, why)

    def drop_scope(self, scope: str) -> None:
        why = "its credential was refused or removed"
        for prefix in self._prompts.in_scope(scope):
            self._refresher.stop(prefix, why)
        for visit in self._visits:
            if visit.request.lane.scope != scope:
                continue
            if visit.conversation.gone:
                visit.conversation = _UNTRACKED
            else:
                self._refresher.call_off(visit.conversation, why)

    def explain(self, now: float, limit: int) -> list[Explanation]:
        """The hottest of the prefixes most recently used or held."""
        sample = max(limit, 500)
        recent = islice(reversed(self._index.entries.values()), sample)
        prefixes = {*recent, *islice(reversed(self._prompts.holders), sample)}
        return explain(list(self._hot.pinned.values()), prefixes, partial(self.paused, now), now, limit)

    def export_model(self) -> bytes:
        return self._models.export()

    def import_model(self, data: bytes) -> None:
        self._models.restore(data)

    def _make_policy(self, settings: Settings) -> Policy:
        return make_policy(settings.policy, self._models, settings.fixed_refreshes, settings.spend_share)

    def _forget(self, prefix: Prefix) -> None:
        self._books.drop_wait(prefix)
        self._refresher.timers.cancel(prefix)
        self._hot.drop(prefix, "")
