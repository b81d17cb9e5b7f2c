"""What changes a row's logits before a draw: biases, penalties and a grammar's mask."""

from math import inf

from lanewise.compiler import F32, F64, I32, I64, U8, Array, Pointer, Value, loop, maximum, pieces, select, when
from lanewise.kernels.across import WIDTH
from lanewise.kernels.sampling.logits import Logits
from lanewise.kernels.sampling.settings import Settings

PENALTY_WINDOW = 64


def _add_biases(logits: Array, settings: Settings) -> None:
    ids, amounts = Array(I64, 0, settings.biased_ids), Array(F64, 0, settings.bias_amounts)
    with when(settings.biases > 0):
        for index in loop(settings.biases):
            logits[ids[index]] += amounts[index].to(F32)


def _penalize_recent(logits: Array, settings: Settings, history: Array, length: Value) -> None:
    """All are read before any is written, so a token that comes twice is penalised once."""
    penalty, first = settings.repetition_penalty.view(F64).to(F32), maximum(length - PENALTY_WINDOW, 0)
    penalized = Array(F32, PENALTY_WINDOW)
    with when(penalty.differs(1) & (first < length)):
        for position in loop(first, length):
            logit = logits[history[position]]
            penalized[position - first] = select(logit > 0, logit / penalty, logit * penalty)
        for position in loop(first, length):
            logits[history[position]] = penalized[position - first]


def _penalize_generated(logits: Array, settings: Settings, history: Array, length: Value, counts: Array) -> None:
    presence, frequency = settings.presence_penalty.view(F64), settings.frequency_penalty.view(F64)
    first = settings.prompt_length
    with when((presence.differs(0) | frequency.differs(0)) & (first < length)):
        for position in loop(first, length):
            counts[history[position]] = 0
        for position in loop(first, length):
            counts[history[position]] += 1
        for position in loop(first, length):
            token = history[position]
            penalty = (counts[token].to(F64) * frequency + presence).to(F32)
            logits[token] -= select(counts[token] > 0, penalty, 0)
            counts[token] = 0  # it has had its penalty


def _apply_mask(logits: Pointer, size: int, mask: Pointer) -> None:
    with when(mask.address.differs(0)):
        for first, length in pieces(size, WIDTH):
            place, is_allowed = logits + 4 * first, (mask + first).load(U8[length]).to(I32).differs(0)
            vector = place.reload(F32[length])  # or LLVM makes a masked store, which is slow on AMD
            place.store(select(is_allowed, vector, -inf))


def adjust(
    raw: Logits, settings: Settings, history: Pointer, length: Value, mask: Pointer, *, out: Pointer, counts: Pointer
) -> None:
    """`counts` is scratch, of an int32 for each token."""
    for first, vector in raw.vectors():
        (out + 4 * first).store(vector)
    logits, tokens = Array(F32, 0, out), Array(I64, 0, history)
    _add_biases(logits, settings)
    _penalize_recent(logits, settings, tokens, length)
    _penalize_generated(logits, settings, tokens, length, Array(I32, 0, counts))
    _apply_mask(out, raw.size, mask)
