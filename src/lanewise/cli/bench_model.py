"""`lanewise bench --end-to-end`."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from lanewise.cli.terminal import console, print_json, print_table, printable, progress_bar
from lanewise.engine.loading.load import load
from lanewise.gates.peers.llama_bench import LlamaBench, Task
from lanewise.gates.speed.end_to_end import measure

_PROMPT, _GENERATED = 512, 64


def bench_model(
    source: str, folders: Sequence[Path], depth: int, threads: int | None, target: str | None, rounds: int, json: bool
) -> None:
    peers = [LlamaBench(folder) for folder in folders]
    if peers and not Path(source).is_file():
        raise ValueError(f"a peer needs the model as a .gguf file, and {source} is not a file")
    model = load(source, threads, target=target)
    tasks = Task(False, depth or _PROMPT), Task(True, _GENERATED, depth)
    with progress_bar() as progress:
        bar = progress.add_task("Timing", total=len(tasks) * rounds)
        results = [
            measure(model, Path(source), task, peers, rounds, lambda: progress.update(bar, advance=1, refresh=True))
            for task in tasks
        ]
    if json:
        setting = {"source": source, "target": model.target, "layout": model.layout, "threads": model.threads}
        print_json({**setting, "rounds": rounds, "results": [*map(asdict, results)]})
        return
    console().print(printable(f"{model}, {model.threads} threads. Tokens a second, best of {rounds} rounds."))
    rows = [
        [
            each.work,
            f"{each.tokens_per_second:.1f}",
            *(f"{peer.tokens_per_second:.1f} ({peer.setting})" for peer in each.peers),
            *([f"{each.ratio:.2f}x"] if peers else []),
        ]
        for each in results
    ]
    print_table(["work", "lanewise", *(peer.name for peer in peers), *["ratio"] * bool(peers)], rows, text_columns=1)
