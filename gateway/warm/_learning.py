"""Adds what this gateway has learned to the stored model, and takes in what the others have."""

from gateway.upstream.backend import Backend
from gateway.upstream.quota import account_of
from policies.warming._evidence import merge

_TRIES = 20
"""Gateways that stop together all save at once, and one wins each round."""
_WORK_A_BYTE, _WORK_A_MODEL = 20, 50_000
"""In bytes of a request body that would take as long to read."""


async def share_model(backend: Backend) -> None:
    """What surely was not stored is kept for the next call. What may have been is never added again."""
    services, models, owner = backend.services, backend.warmer.models, account_of(backend.config).encode()
    state = services.state
    refused: list[bytes | None] = []
    for _ in range(_TRIES):
        if not (state.history and state.is_whole):
            return
        try:
            [stored] = await state.read("model", [owner])
        except OSError:
            return
        if [stored] == refused:  # Nobody came between, so the store is failing.
            return
        news = models.news()
        work = _WORK_A_BYTE * len(stored or b"") + _WORK_A_MODEL * len(news)
        (record, evidence), _ = await services.sideline.run("", work, merge, stored, news)
        refused = []
        try:
            if record is not None and not await state.swap("model", owner, stored, record):
                refused = [stored]
        finally:  # A shutdown may cancel the wait for the answer, and then saves once more.
            if not refused:
                models.adopt(evidence, news)
        if not refused:
            return
