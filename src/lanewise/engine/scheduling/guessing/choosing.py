"""Which guesses a pass takes: as many as give the most tokens for its time."""

from collections import Counter
from itertools import accumulate

from lanewise.engine.graph.recorder import Shape
from lanewise.engine.scheduling.chunks import Chunk
from lanewise.engine.scheduling.guessing.costs import PassCosts
from lanewise.engine.scheduling.guessing.draft import Draft
from lanewise.engine.scheduling.request import Request
from lanewise.files.errors import ModelFileError
from lanewise.kernels.tokens import MOST_GUESSES


def add_guesses(chunks: list[Chunk], largest: Shape, costs: PassCosts) -> None:
    """To the chunks that end with their request's last token. What a grammar forces is a guess that cannot be wrong."""
    guessing = [chunk for chunk in chunks if chunk.request.guesses_ahead and chunk.reaches_the_end]
    if not guessing:
        return
    fed = sum(chunk.count for chunk in chunks)
    outputs = sum(max(state.length + count - request.first_output, 0) for request, state, count in chunks)
    room, drafts = min(largest.tokens - fed, largest.outputs - outputs), dict[Request, Draft]()

    def worth(seconds: float) -> float:
        """A pass gives `fed` tokens for its time, so a guess must do as well for what it adds."""
        plain = costs.seconds(fed)
        return fed * (costs.relative(fed, 1) - 1) + (seconds / plain if plain else 0)

    for request, state, _ in guessing:
        if (most := min(request.room_for_guesses, room, MOST_GUESSES)) <= 0:
            continue
        if forced := request.forced_tokens()[:most]:
            request.guesses = forced
            room -= len(forced)
        elif request.draft:
            request.draft.start(request.tokens, state, most, worth)
            drafts[request] = request.draft
    for request, draft in list(drafts.items()):
        try:
            draft.finish()
        except ModelFileError as error:  # which is not for whoever happens to be running this pass
            request.fail(error)
            del drafts[request]
    _take_the_likeliest(drafts, fed, room, costs)


def _take_the_likeliest(drafts: dict[Request, Draft], fed: int, room: int, costs: PassCosts) -> None:
    """Each request's guesses only grow less likely, so it keeps some of its first."""
    offers = [(guess.chance, request) for request, draft in drafts.items() for guess in draft.offers]
    offers = sorted(offers, key=lambda offer: -offer[0])[:room]
    expected = accumulate((chance for chance, _ in offers), initial=float(fed))
    rates = [tokens / costs.relative(fed, count) for count, tokens in enumerate(expected)]
    taken = Counter(request for _, request in offers[: rates.index(max(rates))])
    for request, count in taken.items():
        request.guesses = [guess.token for guess in drafts[request].offers[:count]]
