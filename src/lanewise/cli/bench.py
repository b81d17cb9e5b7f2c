"""`lanewise bench`."""

from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import numpy as np

from lanewise.cli.bench_model import bench_model
from lanewise.cli.bench_server import bench_server
from lanewise.cli.chart import Chart
from lanewise.cli.options import Count, Flag, Repeatable, Rounds, parse_shape
from lanewise.cli.terminal import console, print_json, print_table, progress_bar
from lanewise.compiler.targets import choose_target
from lanewise.files.gguf import open_gguf
from lanewise.formats import FORMATS, find_format
from lanewise.gates.peers.worker import Peer
from lanewise.gates.speed.bench import RAM_BYTES, ROW, Bench, Cell, Workload, cached_slice, model_matrices, workloads
from lanewise.gates.speed.limits import Limits
from lanewise.gates.speed.timing import pinned
from lanewise.gates.weights import random_weights


def bench(
    file: Path | None = None,
    /,
    *,
    peer: Annotated[tuple[Path, ...], Repeatable] = (),
    format: Annotated[tuple[str, ...], Repeatable] = (),
    tokens: Annotated[tuple[Count, ...], Repeatable] = (1, 2, 3, 4, 8),
    layout: Annotated[tuple[Literal["compact", "expanded", "mapped"], ...], Repeatable] = ("compact", "expanded"),
    place: Annotated[tuple[Literal["cache", "RAM"], ...], Repeatable] = ("cache", "RAM"),
    shape: str = "1024x4096",
    target: str | None = None,
    rounds: Rounds = 3,
    plot: Path | None = None,
    end_to_end: Flag = False,
    server: Flag = False,
    depth: Count | None = None,
    threads: Count | None = None,
    json: Flag = False,
) -> None:
    """Time `linear` on one pinned thread, by format and token count; or a whole model, or its server.

    Args:
        file: A .gguf file whose own matrices are timed. Without it, random ones are.
        peer: A folder with a built libggml, from llama.cpp or ik_llama.cpp, to time in the same run. Repeatable.
            With --end-to-end, the folder with its llama-bench, and with --server, its llama-server.
        format: Only this format. Repeatable.
        tokens: A token count. Repeatable.
        layout: Only this layout.
        place: Only weights in cache, or only 256 MiB or more of them.
        shape: ROWSxCOLUMNS of the random matrices.
        target: The instruction set. By default, the best that this CPU has.
        rounds: How many turns each side has: at least 3.
        plot: Also write a chart to this .svg or .png file. It needs matplotlib.
        end_to_end: Time the model FILE on a prompt of 512 tokens, and generating 64.
        server: Time `lanewise serve FILE` under many conversations at once.
        depth: With --end-to-end, time a prompt of this many tokens, and generating after it.
        threads: With --end-to-end or --server, how many each side uses. By default, the usable cores.
        json: Print JSON, for scripts.
    """
    if server:
        if file is None or end_to_end or depth or target or plot:
            raise ValueError("--server needs a model, and takes none of --end-to-end, --depth, --target and --plot")
        return bench_server(str(file), peer, threads, rounds, json)
    if end_to_end:
        if file is None:
            raise ValueError("--end-to-end needs a model")
        return bench_model(str(file), peer, depth or 0, threads, target, rounds, json)
    if depth or threads:
        raise ValueError("--depth and --threads go with --end-to-end")
    chart = Chart(plot) if plot else None  # before the long part, since it can refuse
    chosen, formats = choose_target(target), [find_format(name).name for name in format or FORMATS]
    loads, skipped = _model_workloads(file, formats, place) if file else (_random_workloads(shape, formats, place), [])

    cells: list[Cell] = []
    with pinned() as core, ExitStack() as stack, progress_bar() as progress:
        peers = [stack.enter_context(Peer(folder)) for folder in peer]
        task = progress.add_task("Timing", total=len(loads) * len(tokens))
        limits = Limits.measure(chosen, RAM_BYTES, rounds)
        for load in loads:
            for measured in Bench(tokens, layout, chosen.name, peers, limits, rounds).measure(load):
                cells += measured
                progress.update(task, advance=1, refresh=True)
    cells.sort(key=lambda cell: (place.index(cell.place), formats.index(cell.format), cell.layout))
    if chart:
        chart.draw(cells, f"lanewise on {chosen.name}, one thread")

    if json:
        setting = {"target": chosen.name, "core": core, "rounds": rounds, "source": str(file or shape)}
        print_json({**setting, "limits": limits._asdict(), "skipped": skipped, "cells": [*map(asdict, cells)]})
        return
    say = console().print
    say(f"Target {chosen.name}, one thread{'' if core is None else f' on core {core}'}, best of {rounds} rounds.")
    say(f"Times are ns per row of {ROW:,} weights, for all the tokens.")
    say(
        "This core's limits: {:.1f} GB/s from RAM; {:.0f} G int8 or {:.0f} G float32 multiply-adds a second.".format(
            *limits
        )
    )
    _print_cells(cells, [each.name for each in peers])
    for name, route in dict.fromkeys((cell.format, route) for cell in cells for route in cell.dropped):
        say(f"Not timed where its {name} product differs from ours: {route}.")
    if skipped:
        say(f"Not timed, for want of a kernel: {', '.join(skipped)}.")


def _random_workloads(shape: str, formats: list[str], places: tuple[str, ...]) -> list[Workload]:
    matrices = (random_weights(format, *parse_shape(shape), np.random.default_rng(0)) for format in formats)
    return [load for weights in matrices for load in workloads(weights, [weights], places)]


def _model_workloads(path: Path, formats: list[str], places: tuple[str, ...]) -> tuple[list[Workload], list[str]]:
    """Also, the formats of the matrices that cannot be timed."""
    with open_gguf(path) as file:
        by_format = model_matrices(file)
        skipped = sorted({tensor.format for tensor in file.tensors.values() if len(tensor.shape) > 1} - set(FORMATS))
    if not (present := [by_format[format] for format in formats if format in by_format]):
        raise ValueError(f"{path} has no matrix in {', '.join(formats)}")
    return [load for matrices in present for load in workloads(cached_slice(matrices), matrices, places)], skipped


def _print_cells(cells: list[Cell], peers: list[str]) -> None:
    def row(cell: Cell) -> list[str]:
        ours = [cell.place, cell.format, cell.layout, str(cell.tokens), f"{cell.ns_per_row:.0f}"]
        theirs = [
            f"{time.ns_per_row:.0f}{'r' if time.route == 'repacked' else ' '}" if time else "-" for time in cell.peers
        ]
        ratio = [f"{cell.ratio:.2f}x" if cell.ratio else "-"] if peers else []
        return [*ours, f"{cell.gb_per_second:.1f}", f"{cell.share_of_limit:.0%} {cell.limit[:3]}", *theirs, *ratio]

    headers = [
        "weights in",
        "format",
        "layout",
        "tokens",
        "ns/row",
        "GB/s",
        "of limit",
        *peers,
        *(["ratio"] if peers else []),
    ]
    print_table(headers, map(row, cells), text_columns=3)
    if peers:
        console().print(
            "Each peer is on its faster route (r: repacked). The ratio is the fastest peer's time over ours."
        )
