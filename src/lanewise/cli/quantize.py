"""`lanewise quantize`."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from math import prod
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from lanewise.cli.options import Count, Flag, Loading
from lanewise.cli.reading import decode
from lanewise.cli.terminal import note, print_json, progress_bar
from lanewise.compiler.targets import choose_target
from lanewise.conversion import convert
from lanewise.engine.loading.filling import PLAIN_FLOATS
from lanewise.engine.loading.layouts import as_shares
from lanewise.engine.loading.sizes import parse_size
from lanewise.files.adapters import adapter_files
from lanewise.files.choosing import ADAPTER, shards_of
from lanewise.files.imatrix import read_imatrix
from lanewise.quantizer.job import Job, Result, Wishes
from lanewise.quantizer.machine import Machine
from lanewise.quantizer.progress import Show
from lanewise.quantizer.recipes import find_recipe
from lanewise.quantizer.source import Source
from lanewise.runtime import thread_count

_USUAL_TYPE = "Q4_K_M"
_MOST_BITS = 32
_SECONDS_BETWEEN_LINES = 30
_ENOUGH_TO_ESTIMATE = 0.02


def quantize(
    model: str,
    /,
    *,
    output: Annotated[Path, Parameter(name=["--output", "-o"])],
    type: str | None = None,
    bits: float | None = None,
    size: str | None = None,
    text: Path | None = None,
    tokens: Count | None = None,
    imatrix: Path | None = None,
    quick: Flag = False,
    adapter: str | None = None,
    revision: str | None = None,
    chat_template: str | None = None,
    pretokenizer: str | None = None,
    threads: Count | None = None,
    json: Flag = False,
) -> None:
    """Make a quantised GGUF file. After a kill, the same command goes on from where it was.

    Args:
        model: A Hugging Face folder, a hub name such as owner/repo, or a .gguf file.
        output: The file to write.
        type: One of llama-quantize's names, such as IQ3_S or Q8_0, for its mixture of formats. By default, Q4_K_M.
        bits: The most bits for a weight, over the whole file. Each tensor's format is chosen by its measured harm.
        size: Like --bits: the most bytes, such as 900M.
        text: A UTF-8 file to calibrate on. By default, the model writes its own.
        tokens: How many to calibrate on. By default, 8,192.
        imatrix: An importance matrix from llama-imatrix, in place of calibration.
        quick: Do not calibrate.
        adapter: A LoRA adapter to merge in: a PEFT folder, a .gguf file, or a hub name.
        revision: For a hub name: a branch, a tag or a commit.
        chat_template: A Jinja template, or a file with one, in place of the model's own.
        pretokenizer: For a model that does not name its own, such as llama-bpe.
        threads: The most to use. By default, the usable cores.
        json: Print JSON, for scripts.
    """
    _only_one({"--type": type, "--bits": bits, "--size": size})
    for option in {"--text": text}, {"--tokens": tokens}:
        _only_one(option | {"--imatrix": imatrix})
        _only_one(option | {"--quick": quick or None})
    if bits is not None and not 0 < bits <= _MOST_BITS:
        raise ValueError(f"--bits must be a positive number, up to {_MOST_BITS}, not {bits}")
    goal = find_recipe(_USUAL_TYPE if type is None else type) if size is None else parse_size("--size", size)
    content = None if text is None else decode(text.read_bytes(), str(text))
    importances = None if imatrix is None else read_imatrix(imatrix)

    loading = Loading(revision=revision, chat_template=chat_template)
    path, named_format = loading.find(model)
    if named_format:
        raise ValueError(f"{model} has no such file: leave :{named_format} out, and give --type")
    if adapter is None and (path / ADAPTER).exists():
        adapter = str(path)
    converted = convert(path, adapter, chat_template=loading.template, pretokenizer=pretokenizer)
    source = Source(model, converted, Machine(choose_target(), thread_count(threads)))
    if bits is not None:
        goal = int(bits * source.weights / 8)
    files = [*filter(None, [text, imatrix]), *(adapter_files(adapter) if adapter else [])]
    if path.is_file():
        files += map(path.with_name, shards_of(path.name))
    job = Job(source, Wishes(goal, 0 if quick or imatrix else tokens, content, importances, files))
    _warn_of(source)
    if not (source.walk.graph.logits or text or quick or imatrix):
        note(f"{model} cannot write, so it has only a few sentences to calibrate on: --text does better")
    with _progress() as show:
        result = job.run(output, show)
    _print_result(output, result, source, json)


def _only_one(options: dict[str, object]) -> None:
    if len(given := [name for name, value in options.items() if value is not None]) > 1:
        raise ValueError(f"{given[0]} cannot go with {given[1]}")


def _warn_of(source: Source) -> None:
    if already := {tensor.format for tensor in source.matrices.values()} - set(PLAIN_FLOATS):
        note(f"{source.name} has {', '.join(sorted(already))} tensors already: any that shrink are rounded twice")
    if "cls.output.weight" in source.shapes and prod(source.shapes.get("token_types.weight", ())[:-1]) > 1:
        note("llama.cpp ignores token types, so it gives other scores than this cross-encoder's; lanewise does not")


@contextmanager
def _progress() -> Iterator[Show]:
    """A bar; or where nobody is watching, a line now and then."""
    started = last_line = time.monotonic()
    with progress_bar(estimates=False) as progress:
        bar = progress.add_task("Starting", total=1)

        def show(stage: str, done: float) -> None:
            nonlocal last_line
            now = time.monotonic()
            left = ""
            if done >= _ENOUGH_TO_ESTIMATE:
                left = f", about {timedelta(seconds=round((now - started) * (1 - done) / done))} left"
            progress.update(bar, description=stage + left, completed=done, refresh=True)
            if progress.disable and now - last_line >= _SECONDS_BETWEEN_LINES:
                note(f"{stage}: {done:.0%} of the job is done{left}")
                last_line = now

        yield show


def _print_result(output: Path, result: Result, source: Source, json: bool) -> None:
    bits, divergence, counts = 8 * result.size / source.weights, result.divergence, Counter[str]()
    for name, format in result.formats.items():
        counts[format] += prod(source.shapes[name])
    if json:
        scores = divergence and {
            "mean": divergence.mean,
            "standard_error": divergence.standard_error,
            "top_agreement": divergence.top_agreement,
            "tokens": divergence.tokens,
        }
        print_json({"bytes": result.size, "bits": bits, "formats": result.formats, "kl_divergence": scores})
        return
    print(f"Wrote {output}: {result.size:,} bytes, {bits:.2f} bits for a weight, {as_shares(counts)}")
    if divergence:
        print(
            f"KL divergence {divergence.mean:.4f} +/- {divergence.standard_error:.4f}, and the same likeliest token "
            f"{divergence.top_agreement:.1%} of the time, on {divergence.tokens:,} held-out tokens"
        )
