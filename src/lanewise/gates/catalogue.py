"""Every way to run a format, and every kernel that can be compiled for it."""

from collections.abc import Hashable, Iterator, Sequence

from lanewise.compiler import Kernel, Target
from lanewise.formats import BlockFormat, Format
from lanewise.kernels.activations.fixed import cut_into_planes, survey
from lanewise.kernels.activations.floats import arrange_floats
from lanewise.kernels.activations.int8 import round_to_int8
from lanewise.kernels.activations.records import RECORD_SIZE
from lanewise.kernels.attention.attend import attend, merge_segments
from lanewise.kernels.attention.heads import Heads
from lanewise.kernels.attention.rotary import rotations
from lanewise.kernels.attention.store import Preparation, gate_heads, store_heads
from lanewise.kernels.dequantize import dequantize
from lanewise.kernels.encoder_rows import add_looked_up, average, standardize
from lanewise.kernels.epilogue import Epilogue, gated_product
from lanewise.kernels.expand import contract, expand
from lanewise.kernels.experts import copy_records, mix, multiply_tiles, prepare_tiles, route
from lanewise.kernels.multiply import floats, multiply, sums
from lanewise.kernels.pack import pack, pack_pieces, pad_last_panel
from lanewise.kernels.panels.columns import span_length
from lanewise.kernels.panels.layout import LAYOUTS, BlockLayout, find_layout
from lanewise.kernels.peak import peak_weights
from lanewise.kernels.projection import prepare, project
from lanewise.kernels.quantize import QUANTIZABLE, quantize
from lanewise.kernels.recurrent.convolution import Convolution, convolve
from lanewise.kernels.recurrent.delay import delay
from lanewise.kernels.recurrent.rules import DeltaRule, MambaRule
from lanewise.kernels.recurrent.scan import normalize_groups, scan
from lanewise.kernels.router import Routing, choose_experts
from lanewise.kernels.rows import (
    add_scaled,
    copy_columns,
    embed,
    gate_rows,
    gather,
    multiply_rows,
    normalize,
    scale_rows,
    soft_cap,
)
from lanewise.kernels.sampling import sample, score
from lanewise.ops.precisions import precisions_of


def layouts_of(format: Format) -> list[str]:
    """Those that differ: without a codebook, expanded is compact."""
    return [name for name in LAYOUTS if name != "expanded" or find_layout(format, name).expanded]


def routes(format: Format, targets: Sequence[Target]) -> Iterator[tuple[Target, str]]:
    """Each target and layout. A gathering target differs from its twin only where there are indices to look up."""
    for target in targets:
        has_twin = target.gathers and any(f"{other.name}-gather" == target.name for other in targets)
        for name in layouts_of(format):
            layout = find_layout(format, name)
            if not has_twin or (isinstance(layout, BlockLayout) and layout.has_indices):
                yield target, name


def kernels(target: Target, format: Format, layout_name: str) -> Iterator[tuple[Kernel, tuple[Hashable, ...]]]:
    """Each kernel, with its options after the target."""
    layout, precisions = find_layout(format, layout_name), precisions_of(format)
    yield from ((gated_product, ("silu",)), (dequantize, (layout,)), (arrange_floats, (span_length(format),)))
    yield from ((prepare, ()), (route, ()), (prepare_tiles, ()), (copy_records, (32, RECORD_SIZE[32])), (mix, (False,)))
    for epilogue in Epilogue(), Epilogue(activation="silu"):
        yield from ((project, (epilogue, 2, 1)), (multiply_tiles, (epilogue,)))
    if format.name in QUANTIZABLE:
        yield quantize, (format, False)
    if not layout.mapped:
        yield pack_pieces, (layout,)
    if layout.expanded:
        yield from ((expand, (format,)), (contract, (format,)))
    elif layout.mapped:
        yield pad_last_panel, (layout,)
    else:
        yield from ((pack, (layout, backwards)) for backwards in (False, True))
    if isinstance(format, BlockFormat):
        yield round_to_int8, (format.activation_block,)
    if "fixed" in precisions:
        yield from ((survey, ()), (cut_into_planes, ()), (peak_weights, (layout,)))
    for precision in precisions:
        most = floats.unrolled_tokens(target, layout) if precision == "float" else sums.unrolled_tokens(target, layout)
        yield from ((multiply, (layout, precision, unrolled)) for unrolled in (*range(1, most + 1), None))


def engine_kernels() -> Iterator[tuple[Kernel, tuple[Hashable, ...]]]:
    """Those that whole models add, at sizes that have both whole vectors and a remainder."""
    heads = Heads(queries=4, keys=2, size=74)
    epilogues = Epilogue(True, "gelu", True), Epilogue(True, "gelu_erf", gated=False)
    yield from ((project, (epilogue, 8, 2)) for epilogue in epilogues)
    yield from ((multiply_tiles, (Epilogue(True, "clamped_swiglu"),)), (mix, (True,)))
    yield from ((choose_experts, (routing,)) for routing in (Routing(37, True), Routing(36, True, True, True, 4, 2)))
    yield from ((attend, (heads,)), (merge_segments, (heads,)), (attend, (Heads(4, 1, 74, latent=48), 50.0)))
    plain, gated = Preparation(74, True, False, False), Preparation(38, False, True, True, 1, True, 100)
    yield from ((store_heads, (heads, plain)), (store_heads, (heads, gated)), (gate_heads, (heads, gated)))
    for size in 74, 96:
        in_bytes = Heads(queries=4, keys=2, size=size, is_int8=True)
        yield from ((attend, (in_bytes,)), (store_heads, (in_bytes, plain)))
    yield from ((kernel, (37,)) for kernel in (gate_rows, scale_rows, multiply_rows, copy_columns, delay))
    yield convolve, (Convolution(channels=549, taps=4, row_size=600, factors=(0,)),)
    yield convolve, (Convolution(channels=37, taps=3, row_size=111, factors=(0, 74), gate=37),)
    yield from ((scan, (rule(key_size=37, value_size=74),)) for rule in (DeltaRule, MambaRule))
    yield normalize_groups, (37, 2)
    yield from ((standardize, (37,)), (average, (37,)), (add_looked_up, (37, "position")))
    yield from ((kernel, (37,)) for kernel in (embed, gather, normalize, add_scaled, soft_cap, rotations))
    yield from ((kernel, (37,)) for kernel in (sample, score))
