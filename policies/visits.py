"""What the end of a real request teaches: who gets credit, what is learned and which prompts are held."""

from msgspec import Struct

from policies.events import Request, Usage
from policies.prefixes import NEVER, Held, Prefix, stored_links
from policies.prompts import PromptStore
from policies.refills import Refiller
from policies.refreshes import Refresher
from policies.returns import ReturnModel, ReturnModels, group_of
from policies.warming.base import saving


class Visit(Struct, eq=False, gc=False):
    """A real request in flight."""

    request: Request
    at: float
    path: list[Prefix]
    conversation: Prefix
    splits: int
    refreshes_before: int = 0
    held: Held | None = None
    revoked: bool = False


class Credit(Struct, frozen=True):
    tokens: int = 0
    """Read only because a warm had kept them or put them there."""
    value: float = 0.0
    warms: int = 0
    """How many warms this made useful."""


NO_CREDIT = Credit()


def readable_links(conversation: Prefix, request: Request) -> int:
    """How much of a conversation's last request this one can read, if that is still cached."""
    common = conversation.links_in_common(request.chain)
    return common if common == conversation.length else stored_links(request.markers, common)


class Bookkeeper:
    def __init__(
        self, prompts: PromptStore, models: ReturnModels, refresher: Refresher, refiller: Refiller
    ) -> None:
        self._prompts = prompts
        self._models = models
        self._refresher = refresher
        self._refiller = refiller

    def undo(self, visit: Visit, path: list[Prefix]) -> None:
        """A request failed, so it renewed nothing and the last good one stands."""
        conversation = visit.conversation
        if conversation.asked == visit.at:
            conversation.refreshes += visit.refreshes_before
        for prefix in (*path, conversation):
            if prefix.asked == visit.at:
                prefix.asked = prefix.real
            if prefix.used == visit.at:
                prefix.used = max(prefix.fresh, prefix.asked)
            if (ttl := prefix.lane.terms.ttl) is not None and prefix.held is not None:
                self._refresher.watch(prefix, ttl)

    def drop_wait(self, prefix: Prefix) -> None:
        if prefix.group >= 0 and (model := self._models.find(prefix.lane)) is not None:
            model.drop_wait(prefix.group, prefix.real)
        prefix.group = -1

    def record(self, visit: Visit, usage: Usage | None, now: float) -> Credit:
        request, conversation = visit.request, visit.conversation
        lane, tokens = request.lane, request.tokens
        ttl = lane.terms.ttl
        scale = usage.input_tokens / tokens[-1] if usage and usage.input_tokens and tokens[-1] else 1.0
        read = usage.read_tokens if usage else None
        model = None if ttl is None else self._models.open(lane.tenant, lane.model, ttl, now)
        common = readable_links(conversation, request) if conversation.requests else 0
        prefixes = [*visit.path, conversation]
        depths = [stored_links(request.markers, prefix.depth) for prefix in visit.path] + [common]
        reach = [round(tokens[depth - 1] * scale) if depth else 0 for depth in depths]
        if model is None:
            rescued, warms = self._refiller.credit(
                prefixes + self._refiller.pinned_along(request), read, visit.at
            )
        else:
            rescued, warms = self._credit(visit, prefixes, reach, read, model)
        depths[-1] = stored_links(request.markers, len(request.chain))
        refusal = self._refusal(visit, usage)
        parent = None
        for prefix, depth, reused in zip(prefixes, depths, reach, strict=True):
            newest = visit.at >= prefix.real
            if newest and model is not None and prefix.group >= 0:
                floor = parent.tokens if parent else 0
                share = max(0, reused - floor) / max(1, prefix.tokens - floor)
                model.end_wait(prefix.group, prefix.real, visit.at, min(1.0, share))
            self._count(prefix, visit.at, ttl, read is not None and 2 * read < reused)
            if newest:
                prefix.length, prefix.tokens = depth, round(tokens[depth - 1] * scale) if depth else 0
                self._open_wait(prefix, visit, usage, model, now)
                if prefix is conversation:
                    self._keep_conversation(visit, parent, common, scale, refusal, now)
                elif refusal is None:
                    self._keep_shared(prefix, visit, parent, scale, now)
            parent = prefix
        return Credit(rescued, saving(lane.terms, rescued), warms) if rescued else NO_CREDIT

    def _credit(
        self, visit: Visit, prefixes: list[Prefix], reach: list[int], read: int | None, model: ReturnModel
    ) -> tuple[int, int]:
        """Compares what was read with what real traffic alone would have left in the cache."""
        oldest = visit.at - model.ttl
        baseline = kept = expired = 0
        for prefix, tokens in zip(prefixes, reach, strict=True):
            if prefix.real >= oldest:
                baseline = max(baseline, tokens)
            elif prefix.warmed >= oldest:
                kept = max(kept, tokens)
            elif prefix.fresh > NEVER:
                expired = max(expired, tokens)
        if read is not None and not kept and expired - baseline >= visit.request.lane.terms.min_tokens > 0:
            model.saw_expiry(min(1.0, max(0, expired - read) / (expired - baseline)))
        rescued = max(0, min(read or 0, kept) - baseline)
        useful = 0
        for prefix, tokens in zip(prefixes, reach, strict=True):
            if prefix.unpaid:
                # Refreshes sent during a slow reply are for the request after it.
                later = min(prefix.unpaid, prefix.refreshes) if prefix is visit.conversation else 0
                if rescued and tokens > baseline:
                    useful += prefix.unpaid - later
                else:
                    self._refresher.wasted += prefix.unpaid - later
                prefix.unpaid = later
        return rescued, useful

    @staticmethod
    def _count(prefix: Prefix, at: float, ttl: float | None, missed: bool) -> None:
        prefix.cold_writes += missed or not prefix.requests
        prefix.pauses += ttl is not None and prefix.requests > 0 and at - prefix.real > ttl
        prefix.requests += 1
        prefix.frequency = prefix.frequency_at(at) + 1
        if at > prefix.real:
            prefix.real = at
            prefix.asked, prefix.fresh, prefix.used = (
                max(prefix.asked, at),
                max(prefix.fresh, at),
                max(prefix.used, at),
            )

    def _open_wait(
        self, prefix: Prefix, visit: Visit, usage: Usage | None, model: ReturnModel | None, now: float
    ) -> None:
        hold = visit.request.hold
        if prefix is not visit.conversation:
            prefix.refreshes, prefix.lane = 0, visit.request.lane
        elif hold == 0 or prefix.ended >= visit.at:
            model = None
        if model is None or prefix.tokens < prefix.lane.terms.min_tokens:
            prefix.group = -1
        else:
            prefix.group = group_of(prefix, usage.stop if usage else "", hold is not None)
            model.begin_wait(prefix.group, visit.at, now)

    def _refusal(self, visit: Visit, usage: Usage | None) -> str | None:
        """Why nothing of this request may be held."""
        request = visit.request
        if not self._refresher.policy.warms:
            return self._refresher.policy.refusal
        if request.prompt is None:
            return "it has no cheap, safe warm"
        if request.hold == 0:
            return "the client said that it will not return"
        if visit.conversation.ended >= visit.at:
            return "its session has ended"
        if visit.revoked:
            return "its credential was refused or removed"
        terms = request.lane.terms
        if usage and usage.read_tokens == usage.write_tokens == 0 and terms.ttl and terms.write_price > 1:
            return "the provider did not cache it"
        return None

    def _keep_conversation(
        self, visit: Visit, parent: Prefix | None, common: int, scale: float, refusal: str | None, now: float
    ) -> None:
        request, conversation = visit.request, visit.conversation
        depth = conversation.length
        # Parting from the last request at the same link again marks a template with a changing tail.
        forks, conversation.fork = 0 < common == conversation.fork, common
        if forks and (request.lane.terms.ttl is None or self._refresher.policy.trims_forks):
            depth = min(depth, common)
        if refusal is None and conversation.refreshes and conversation.note.startswith("its last refresh"):
            refusal = conversation.note
        if refusal is None:
            held = self._take(visit, depth, scale, request.hold)
            if (refusal := self._objection(conversation, held, parent, now)) is None:
                self._hold(conversation, held, parent)
                return
        self._prompts.release(conversation, refusal, request.chain)
        if not conversation.unpaid and conversation.flying is None:
            self._refresher.timers.cancel(conversation)

    def _keep_shared(
        self, prefix: Prefix, visit: Visit, parent: Prefix | None, scale: float, now: float
    ) -> None:
        held, depth = prefix.held, prefix.length
        if held is not None and held.depth == depth and now - held.since < self._prompts.max_seconds / 2:
            prefix.note = ""
            if prefix.lane.terms.ttl is None:
                self._refiller.note_use(
                    prefix, prefix.tokens - (parent.tokens if parent and parent.held else 0)
                )
            return
        held = self._take(visit, depth, scale, None)
        if (refusal := self._objection(prefix, held, parent, now)) is not None:
            if prefix.held is None:
                prefix.note = refusal
            return
        held.prompt, held.chain, held.tokens = held.prompt.cut(depth), held.chain[:depth], held.tokens[:depth]
        self._hold(prefix, held, parent)

    @staticmethod
    def _take(visit: Visit, depth: int, scale: float, hold: float | None) -> Held:
        request = visit.request
        assert request.prompt is not None
        key = visit.conversation.key
        return Held(
            request.prompt, request.chain, request.tokens, depth, scale, visit.at, key, request.opening, hold
        )

    def _objection(self, prefix: Prefix, held: Held, parent: Prefix | None, now: float) -> str | None:
        if not held.depth:
            return "no cache marker covers it"
        if prefix.lane.terms.ttl is None:
            return "it has been requested only once" if prefix.requests < 2 else None
        candidate = self._refresher.candidate(prefix, held, parent, now)
        if isinstance(candidate, str):
            return candidate
        return None if self._refresher.policy.wants(candidate, now) else self._refresher.policy.refusal

    def _hold(self, prefix: Prefix, held: Held, parent: Prefix | None) -> None:
        self._prompts.hold(prefix, held)
        if (ttl := prefix.lane.terms.ttl) is not None:
            self._refresher.watch(prefix, ttl)
        else:
            shared = parent.tokens if parent and parent.held else 0
            self._refiller.note_use(prefix, held.tokens_through(held.depth) - shared)
