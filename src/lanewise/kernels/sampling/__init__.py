"""Draws or scores a token for each row of logits. A draw depends only on its row and its `Draw`."""

from math import e, log2, nan

import numpy as np

from lanewise.compiler import (
    CACHE_LINE,
    F32,
    F64,
    I64,
    U64,
    Array,
    Float,
    Kernel,
    Pointer,
    Struct,
    Target,
    Value,
    Variable,
    constant,
    loop,
    maximum,
    minimum,
    select,
    when,
)
from lanewise.kernels.elementary import softmax_weight
from lanewise.kernels.sampling.adjustments import adjust
from lanewise.kernels.sampling.candidates import Candidates
from lanewise.kernels.sampling.logits import Logits, is_finite, logarithm
from lanewise.kernels.sampling.settings import Settings

RANDOM_BITS = 53
NO_TOKEN = -1
_PIECE = 8192  # logits
_LOWEST = float(np.finfo(np.float32).min)


class Draw(Struct):
    settings: Pointer  # a sampler's `Settings`; null to score `token` and draw nothing
    history: Pointer  # the request's int64 token ids
    length: Value  # how many of them come before this row's token
    token: Value  # when scoring, the id to score; when drawing, the random bits of this position
    mask: Pointer  # null, or one byte for each token: nonzero if a grammar allows it


class Drawn(Struct):
    token: Value  # NO_TOKEN if the logits are not finite, or nothing can be drawn
    log_probability: Float  # under the logits as the model gave them; NaN for NO_TOKEN


class Softmax(Struct):
    """Of a piece of a row's logits, as the model gave them."""

    peak: Float
    total: Value  # the bits of a float64; NaN if a logit is, or if the peak is infinite


def pieces_in(vocabulary: int) -> int:
    return -(-vocabulary // _PIECE)


def scratch_size(vocabulary: int) -> int:
    """Bytes for each row: two arrays of 32 bits for each token, each with room for a whole vector after its end."""
    return 2 * CACHE_LINE * (4 * vocabulary // CACHE_LINE + 2)


def _filter(candidates: Candidates, settings: Settings, total: Value, vocabulary: int) -> None:
    """Applies top-k and top-p, each after a floor that leaves it few to choose among."""
    top_p, min_p = settings.top_p.view(F64), settings.min_p.view(F64).to(F32)
    has_top_k = settings.top_k > 0
    out_of_reach = (1.0 - top_p) * total / vocabulary  # all the tokens below this have too little between them
    floor = Variable(minimum(maximum(out_of_reach.to(F32), min_p), 1.0))
    with when(has_top_k):
        floor.value = candidates.floor_of_top(settings.top_k)
    with when(floor.value > 0):
        candidates.keep_from(floor.value)
    whole = Variable(total)
    with when(has_top_k):
        candidates.keep_top(settings.top_k)
        whole.value = candidates.mass_from(constant(F32, 0))
    with when(top_p < 1):
        candidates.keep_mass(top_p * whole.value)


def _draw_at_random(target: Target, logits: Logits, peak: Value, draw: Draw, weights: Pointer, ids: Pointer) -> Value:
    settings, token = Settings.load(draw.settings), Variable(constant(I64, NO_TOKEN))
    factor = minimum(maximum(log2(e) / settings.temperature.view(F64), 1e-30), 1e30).to(F32)
    total = logits.total_weight(target, peak, factor, out=weights)
    with when(is_finite(total)):
        candidates = Candidates(weights, ids, logits.size)
        _filter(candidates, settings, total, logits.size)
        share = draw.token.to(F64) * 2.0**-RANDOM_BITS
        token.value = candidates.pick(share, least=settings.min_p.view(F64).to(F32))
    return token.value


def _draw(target: Target, raw: Logits, draw: Draw, scratch: Pointer) -> Value:
    settings, token = Settings.load(draw.settings), Variable(constant(I64, NO_TOKEN))
    floats, integers = scratch, scratch + scratch_size(raw.size) // 2
    is_adjusted = settings.adjusts.differs(0) | draw.mask.address.differs(0)
    logits = Logits(raw.start.unless(is_adjusted, floats), raw.size)
    with when(is_adjusted):
        adjust(raw, settings, draw.history, draw.length, draw.mask, out=floats, counts=integers)
    peak = logits.peak()
    with when(is_finite(peak)):
        is_greedy = settings.temperature.view(F64).equals(0)
        with when(is_greedy):
            token.value = logits.first_with(peak)
        with when(~is_greedy):
            token.value = _draw_at_random(target, logits, peak, draw, floats, integers)
    return token.value


@Kernel
def sample(
    target: Target,
    vocabulary: int,
    *,
    begin: Value,
    end: Value,
    logits: Pointer,
    draws: Pointer,
    scratch: Pointer,
    softmaxes: Pointer,
    drawn: Pointer,
) -> None:
    """A row of float32 logits, which it leaves unchanged, has an item for its token, and one for each `Softmax`.

    So threads can share a row. `score` must follow.
    """
    pieces = pieces_in(vocabulary)
    last = vocabulary - (pieces - 1) * _PIECE
    for item in loop(begin, end):
        row, piece = item // (pieces + 1), item % (pieces + 1) - 1
        raw, draw = Logits(logits + row * 4 * vocabulary, vocabulary), Draw.load(draws, row)
        for is_this_kind, size in ((piece >= 0) & (piece < pieces - 1), _PIECE), (piece.equals(pieces - 1), last):
            with when(is_this_kind):
                own = Logits(raw.start + piece * 4 * _PIECE, size)
                peak = maximum(own.peak(), _LOWEST)  # so that a piece with no possible token adds nothing
                Softmax(peak, own.total_weight(target, peak, log2(e)).view(I64)).store(softmaxes, row * pieces + piece)
        with when(piece < 0):
            token = Variable(draw.token)
            with when(draw.settings.address.differs(0)):
                token.value = _draw(target, raw, draw, scratch + row * scratch_size(vocabulary))
            Drawn(token.value, constant(F32, nan)).store(drawn, row)


def _merge(target: Target, softmaxes: Pointer, count: int) -> tuple[Value, Value]:
    """The peak and the total of a whole row."""
    peak, total = Variable(constant(F32, _LOWEST)), Variable(constant(F64, 0))
    for piece in loop(count):
        peak.value = maximum(Softmax.load(softmaxes, piece).peak, peak.value)
    for piece in loop(count):
        softmax = Softmax.load(softmaxes, piece)
        total.value += softmax.total.view(F64) * softmax_weight(target, (softmax.peak - peak.value) * log2(e)).to(F64)
    return peak.value, total.value


@Kernel
def score(
    target: Target, vocabulary: int, *, begin: Value, end: Value, logits: Pointer, softmaxes: Pointer, drawn: Pointer
) -> None:
    """An item is a row, whose `Drawn` it completes."""
    for row in loop(begin, end):
        token, pieces = Drawn.load(drawn, row).token, pieces_in(vocabulary)
        peak, total = _merge(target, softmaxes + row * pieces * Softmax.size, pieces)
        has_token = is_finite(total) & (total > 0) & (token.to(U64) < vocabulary)
        logit = Array(F32, 0, logits)[row * vocabulary + select(has_token, token, 0)]
        log_probability = (logit.to(F64) - peak.to(F64) - logarithm(total)).to(F32)
        Drawn(select(has_token, token, NO_TOKEN), select(has_token, log_probability, nan)).store(drawn, row)
