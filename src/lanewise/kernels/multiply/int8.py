"""The `int8` precision: exact sums within a block, and blocks added in column order by FMA."""

from collections.abc import Iterable

from lanewise.compiler import F32, Array, Index, Target, loop, minimum, select, when
from lanewise.kernels.multiply.call import MAX_TOKENS, Call
from lanewise.kernels.multiply.sums import Summer, Sums
from lanewise.kernels.multiply.tiles import STRETCH, choose_tile
from lanewise.kernels.panels.layout import BlockLayout
from lanewise.kernels.panels.sources import Place

_BAND = 8  # panels


def multiply_int8(target: Target, layout: BlockLayout, unrolled: int | None, call: Call) -> None:
    summer = Summer(target, layout, call, unrolled or call.tokens)
    if unrolled:
        _by_panel(target, summer, unrolled, call)
    else:
        _by_band(target, summer, call)


def _add(target: Target, results: Array, by_token: Iterable[tuple[Index, Sums]]) -> None:
    for token, sums in by_token:
        results[token] = sums.added_to(target, results[token])


def _by_panel(target: Target, summer: Summer, tokens: int, call: Call) -> None:
    """Few tokens: the weights are read in order, and the results stay in registers."""
    results = Array(target.vector(F32), tokens)
    for panel in loop(call.begin, call.end):
        for token in range(tokens):
            results[token] = 0
        _add(target, results, summer.panel(panel))
        finished = Array.of([results[token] for token in range(tokens)])
        for index in loop(tokens):
            call.output.store(index, panel, finished[index])


def _by_band(target: Target, summer: Summer, call: Call) -> None:
    """Many tokens: a band of panels passes over each stretch of the activations while that is in the nearest cache.

    Results then go out in runs. A vector at a time would be slow where tokens lie a power of two apart.
    """
    band, blocks = _BAND, call.matrix.blocks
    length = blocks if summer.reader.layout.mapped else STRETCH // summer.format.block  # a file's rows must stream
    results = Array(target.vector(F32), band * MAX_TOKENS)
    tile = choose_tile(summer)
    for index in loop((call.end - call.begin + band - 1) // band):
        first = call.begin + index * band
        stop = minimum(first + band, call.end)
        for place in loop((stop - first) * call.tokens):
            results[place] = 0
        for stretch in loop((blocks + length - 1) // length):
            start, end = stretch * length, minimum((stretch + 1) * length, blocks)
            for panel in loop(first, stop):
                in_stretch, in_band = panel + 1 < stop, end < blocks
                then = Place(
                    select(in_stretch, panel + 1, select(in_band, first, minimum(stop, call.end - 1))),
                    select(in_stretch, start, select(in_band, end, 0)),
                )
                if not tile:
                    sums = summer.stretch(Place(panel, start), end, then, jumps=True)
                    _add(target, results.after((panel - first) * call.tokens), sums)
                    continue
                slot = (panel - first) % tile.panels
                for block in summer.open_each(Place(panel, start), end, then, jumps=True):
                    tile.decode(slot, block - start)
                with when(slot.equals(tile.panels - 1) | ~in_stretch):
                    own = results.after((panel - slot - first) * call.tokens)
                    tile.multiply(summer.records_of(start), end - start, own)
        for token in loop(call.tokens):
            for panel in loop(first, stop):
                call.output.store(token, panel, results[(panel - first) * call.tokens + token])
