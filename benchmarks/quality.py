"""Charts KL divergence against generating speed: our files on lanewise, and llama-quantize's on the faster peer.

python benchmarks/quality.py BASE.kld CHART.svg --ours FILE... --theirs FILE... --peers LLAMA PEER...

BASE.kld is from `llama-perplexity -m ORIGINAL -f TEXT --kl-divergence-base BASE.kld`. LLAMA's llama-perplexity scores
each file against that, which is slow, so its report is kept beside the file.
"""

import argparse
import re
import subprocess
from pathlib import Path

from matplotlib.figure import Figure

import lanewise as lw
from lanewise.gates.peers.llama_bench import LlamaBench, Task
from lanewise.gates.speed.end_to_end import measure

GENERATING = Task(generating=True, tokens=32)


def divergence(file, base, llama):
    report = file.with_suffix(f".{base.stem}.txt")
    if not report.exists() or report.stat().st_mtime < file.stat().st_mtime:
        command = [llama / "llama-perplexity", "-m", file, "--kl-divergence-base", base, "--kl-divergence"]
        report.write_bytes(subprocess.run(command, capture_output=True, check=True).stdout)
    return float(re.search(rb"Mean +KLD: +([\d.]+)", report.read_bytes())[1])


def speed(file, peers):
    """Ours, unless there are peers."""
    rates = measure(lw.load(file), file, GENERATING, peers, rounds=3, tick=lambda: None)
    return max(peer.tokens_per_second for peer in rates.peers) if peers else rates.tokens_per_second


def draw(sides, path):
    axes = (figure := Figure((7, 4), layout="constrained")).subplots()
    for label, points in sides.items():
        sizes, speeds, divergences = zip(*sorted(points), strict=True)
        axes.plot(speeds, divergences, "o-", label=label)
        for size, *point in zip(sizes, speeds, divergences, strict=True):
            axes.annotate(f"{size / 1e6:,.0f} MB", point, xytext=(6, 4), textcoords="offset points", fontsize=8)
    axes.set(xlabel="tokens a second", ylabel="KL divergence (lower is better)", yscale="log")
    axes.margins(0.12)
    axes.set_xlim(left=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "base", "chart":
        parser.add_argument(name, type=Path)
    for name in "--ours", "--theirs", "--peers":
        parser.add_argument(name, type=Path, nargs="+", required=True)
    given = parser.parse_args()
    sides = {
        "lanewise quantize, on lanewise": (given.ours, []),
        "llama-quantize, on the faster peer": (given.theirs, [*map(LlamaBench, given.peers)]),
    }
    points = {label: [] for label in sides}
    for label, (files, peers) in sides.items():
        for file in files:
            point = file.stat().st_size, speed(file, peers), divergence(file, given.base, given.peers[0])
            print("{}: {:,} bytes, {:.1f} tokens a second, KL {:.4f}".format(file, *point), flush=True)
            points[label].append(point)
    draw(points, given.chart)
