"""The passes through a model that write its matrices, and the one that judges the result."""

from collections.abc import Iterator, Mapping
from math import prod

from lanewise.engine.divergence import Divergence
from lanewise.files.stored import Stored
from lanewise.quantizer.calibration import Calibration
from lanewise.quantizer.machine import Floats, Machine
from lanewise.quantizer.output import Output
from lanewise.quantizer.progress import Report
from lanewise.quantizer.rounding.matrices import slabs
from lanewise.quantizer.walk import Stream, Texts, Walk


def write_plainly(
    output: Output,
    tensors: Mapping[str, Stored],
    formats: Mapping[str, str],
    importances: Mapping[str, Floats],
    machine: Machine,
    report: Report,
) -> None:
    """With no feedback. A tensor that has none of the `formats` is copied."""
    total, done = sum(prod(tensor.shape) for tensor in tensors.values()), 0
    for name, tensor in tensors.items():
        if not output.has(name):
            guides = importances[name] if name in importances else [None] * len(tensor.parts)
            format = formats.get(name, tensor.format)
            own = (slab for part, guide in enumerate(guides) for slab in slabs(tensor, part, format, guide, machine))
            output.write_tensor(name, own)
        done += prod(tensor.shape)
        report(done / max(total, 1))


def write_calibrated(output: Output, walk: Walk, texts: Texts, formats: Mapping[str, str], report: Report) -> None:
    """`formats` go by the matrices' names in the model. What has been written already is only run."""
    original, drifted = Stream(texts, {}), Stream(texts, {})
    of_head = [name for node in walk.head for name in walk.names(node)]
    for node in walk.steps(report):
        is_head, originals = node in walk.head, walk.originals(node)
        # Embeddings that also give the logits wait until then.
        own = {name: formats[name] for name in originals if name in formats and (is_head or name not in of_head)}
        if not all(map(output.has, own)):
            output.write_matrices(Calibration(walk, original, drifted, originals, own).run(node))
        if not is_head:
            walk.advance(node, original, originals)
            written = {name: walk.machine.matrix(output.read_matrix(name), format) for name, format in own.items()}
            walk.advance(node, drifted, originals | written)


def judge(original: Walk, result: Walk, texts: Texts, report: Report) -> Divergence:
    expected = _logits(original, texts, lambda done: report(0.75 * done))  # floats take longer
    found = _logits(result, texts, lambda done: report(0.75 + 0.25 * done))
    divergence = Divergence()
    for pair in zip(expected, found, strict=True):
        divergence.add(*pair)
    return divergence


def _logits(walk: Walk, texts: Texts, report: Report) -> Iterator[Floats]:
    """Of the second half of each text, as llama-perplexity scores it."""
    stream, matrices = Stream(texts, {}), {}
    for node in walk.steps(report):
        matrices = walk.originals(node, is_exact=True)
        if node not in walk.head:
            walk.advance(node, stream, matrices)
    for own in stream.each_text():
        yield walk.outputs(own, matrices)[len(own.texts[0]) // 2 :]
