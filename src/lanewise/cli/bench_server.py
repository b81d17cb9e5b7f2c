"""`lanewise bench --server`."""

from collections.abc import Sequence
from pathlib import Path

from lanewise.cli.terminal import console, print_json, print_table, printable, progress_bar
from lanewise.engine.loading.load import load
from lanewise.gates.peers.servers import LLAMA_SETTINGS, llama_command, our_command, running
from lanewise.gates.speed.serving import LOADS, Load, Script, Timing
from lanewise.runtime import thread_count
from lanewise.text import Tokenizer

_OURS = "lanewise"
_WARMING_SEED = 1 << 30


def bench_server(source: str, folders: Sequence[Path], threads: int | None, rounds: int, json: bool) -> None:
    """Each side's best round counts. In the first, a peer tries all its settings; after that, only the fastest."""
    threads, tokenizer = thread_count(threads), load(source, layout="mapped").tokenizer
    results: dict[str, dict[str, Timing]] = {}
    with progress_bar() as progress:
        bar = progress.add_task("Timing", total=len(LOADS) * rounds)
        for title, work in LOADS.items():
            commands = {_OURS: our_command(source, threads)} | {
                f"{folder} {setting}": llama_command(folder, source, threads, work.conversations, setting)
                for folder in folders
                for setting in LLAMA_SETTINGS
            }
            best = results[title] = {}
            for seed in range(rounds):
                for name in _still_in_the_race(best) or commands:
                    timing = _time(commands[name], tokenizer, work, seed)
                    best[name] = min(best.get(name, timing), timing)
                progress.update(bar, advance=1, refresh=True)
    if json:
        timings = {title: {name: each._asdict() for name, each in best.items()} for title, best in results.items()}
        print_json({"source": source, "threads": threads, "rounds": rounds, "results": timings})
        return
    console().print(printable(f"{source}, {threads} threads, best of {rounds} rounds."))
    rows = [
        [
            title,
            name,
            f"{each.seconds:.1f}",
            f"{each.first_token_seconds:.2f}",
            f"{each.cached_share:.0%}",
            _ratio(each, best),
        ]
        for title, best in results.items()
        for name, each in best.items()
    ]
    print_table(["work", "server", "seconds", "median first token", "cached", "over ours"], rows, text_columns=2)


def _still_in_the_race(best: dict[str, Timing]) -> list[str]:
    peers = sorted(best.keys() - {_OURS}, key=best.__getitem__)
    return [_OURS, *peers[:1]] if best else []


def _time(command: list[str], tokenizer: Tokenizer, work: Load, seed: int) -> Timing:
    """On a new server, after a small load that readies its kernels."""
    with running(command) as server:
        Script(tokenizer, work._replace(turns=1, system=0, question=4, answer=4), _WARMING_SEED).time(server)
        return Script(tokenizer, work, seed).time(server)


def _ratio(timing: Timing, best: dict[str, Timing]) -> str:
    return f"{timing.seconds / best[_OURS].seconds:.2f}x"
