"""The benchmark as a chart."""

from collections.abc import Sequence
from pathlib import Path

from lanewise.gates.speed.bench import ROW, Cell
from lanewise.integrations.extras import needing


class Chart:
    def __init__(self, path: Path) -> None:
        with needing("plot"):
            import matplotlib  # noqa: F401 (before the timing, which is long)
        if path.suffix.lower() not in (".svg", ".png") or not path.parent.is_dir():
            raise ValueError(f"--plot must be a .svg or .png file in a folder that exists, not {path}")
        self.path = path

    def draw(self, cells: Sequence[Cell], title: str) -> None:
        """A panel for each place, and a bar for each cell: its ratio if peers were timed, and otherwise its rate."""
        from matplotlib import colormaps
        from matplotlib.figure import Figure

        places, counts = [*dict.fromkeys(c.place for c in cells)], sorted({c.tokens for c in cells})
        has_peers, figure = any(c.ratio for c in cells), Figure((12, 0.6 + 3.4 * len(places)), layout="constrained")
        names = [c.format if c.layout == "compact" else f"{c.format} {c.layout}" for c in cells]
        groups, width = [*dict.fromkeys(names)], 0.8 / len(counts)
        for place, axes in zip(places, figure.subplots(len(places), squeeze=False)[:, 0], strict=True):
            for index, tokens in enumerate(counts):
                own = [
                    (name, c) for name, c in zip(names, cells, strict=True) if (c.place, c.tokens) == (place, tokens)
                ]
                axes.bar(
                    [groups.index(name) - 0.4 + (index + 0.5) * width for name, _ in own],
                    [(c.ratio or 0) if has_peers else ROW * tokens / c.ns_per_row for _, c in own],
                    width,
                    color=colormaps["viridis"](0.85 * index / max(1, len(counts) - 1)),
                    label=f"{tokens} token{'s' * (tokens > 1)}",
                )
            if has_peers:
                axes.axhline(1, color="black", linewidth=0.8)
            axes.set_xticks(range(len(groups)), groups, rotation=45, ha="right")
            axes.set(title=f"{title}, weights in {place}", xlim=(-0.6, len(groups) - 0.4))
            axes.set_ylabel("times as fast as the faster peer" if has_peers else "G multiply-adds a second")
            axes.spines[["top", "right"]].set_visible(False)
            axes.legend(frameon=False, ncols=len(counts))
        figure.savefig(self.path)
