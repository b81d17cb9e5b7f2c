"""From a model to a quantised GGUF file, stage by stage."""

import gc
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from threadpoolctl import threadpool_limits

from lanewise.engine.divergence import Divergence
from lanewise.engine.loading.checkpoint import read_gguf
from lanewise.files.errors import ModelFileError
from lanewise.quantizer import corpus, passes
from lanewise.quantizer.budget import Budget
from lanewise.quantizer.corpus import HELD_OUT, Corpus
from lanewise.quantizer.journal import Journal
from lanewise.quantizer.machine import Floats
from lanewise.quantizer.output import Output, beside, check_writable
from lanewise.quantizer.progress import Report, Show, reports
from lanewise.quantizer.recipes import Recipe
from lanewise.quantizer.rounding.matrices import bits_of
from lanewise.quantizer.source import Formats, Source
from lanewise.quantizer.survey import FEEDBACK_TEXTS, PROBING_TEXTS, Survey
from lanewise.quantizer.walk import Walk
from lanewise.runtime import divide_up

_USUAL_TOKENS = 8192
_BITS_PAST_CALIBRATING = 8  # it could gain nothing, since it takes Q8_0 for the original


class Stage(StrEnum):
    WRITING = "Writing text"
    SURVEYING = "Measuring harm"
    ROUNDING = "Rounding"
    CALIBRATING = "Calibrating"
    JUDGING = "Scoring"


@dataclass(frozen=True)
class Wishes:
    goal: Recipe | int  # or the most bytes
    tokens: int | None = None  # to calibrate on; 0 for none
    text: str | None = None
    importances: Mapping[str, Floats] | None = None
    files: Sequence[Path] = ()  # that it is made from, besides those with the model's tensors


class Result(NamedTuple):
    size: int
    formats: dict[str, str]
    divergence: Divergence | None  # an encoder has no logits


class Job:
    """Making one checks all that can be checked before the slow part."""

    def __init__(self, source: Source, wishes: Wishes) -> None:
        self._source, self._wishes, self._walk = source, wishes, source.walk
        self._importances = _fitted(wishes.importances or {}, source)
        tokens = _USUAL_TOKENS if wishes.tokens is None else wishes.tokens
        self._to_calibrate = divide_up(tokens, self._walk.length)  # texts
        self._choice: Formats | Budget
        if isinstance(wishes.goal, Recipe):
            self._recipe: Recipe | None = wishes.goal
            self._choice = source.formats_by(wishes.goal)
            self._most_bytes = source.size_with(self._choice)
            if all(bits_of(format) >= _BITS_PAST_CALIBRATING for format in self._choice.values()):
                _refuse_guides(wishes, wishes.goal)
                self._to_calibrate = 0
            self._texts_needed = self._to_calibrate
        else:
            self._recipe, self._choice = None, Budget(source, wishes.goal)
            self._most_bytes = min(wishes.goal, source.size_with({}))
            self._texts_needed = max(self._to_calibrate, PROBING_TEXTS + FEEDBACK_TEXTS * bool(self._to_calibrate))
        self._walk.check_memory(self._to_calibrate)
        self._given = None if wishes.text is None else corpus.cut_up(wishes.text, source, self._texts_needed)
        if self._given and wishes.tokens and len(self._given.calibration) < self._to_calibrate:
            found = sum(map(len, self._given.calibration))
            raise ValueError(f"--tokens is {wishes.tokens:,}, and the text has {found:,} besides those held out")

    def run(self, output: Path, show: Show) -> Result:
        inputs = [*self._source.files, *self._wishes.files]
        check_writable(output, inputs, self._most_bytes)
        partial, journal_path = beside(output, "partial"), beside(output, "journal")
        with journal_path.open("a+b") as file, threadpool_limits(self._source.machine.threads):
            journal = Journal(file, self._digest(inputs))
            try:
                result = self._make(partial, journal, reports(self._costs(journal), show))
            except BaseException as error:
                if journal.is_empty or isinstance(error, ModelFileError):  # with which it would only fail again
                    file.close()
                    partial.unlink(missing_ok=True)
                    journal_path.unlink()
                raise
            gc.collect()  # Windows cannot rename a file while anything still maps it
            partial.replace(output)
        journal_path.unlink()
        return result

    def _make(self, path: Path, journal: Journal, report: Mapping[str, Report]) -> Result:
        source, walk = self._source, self._walk
        texts = self._given or Corpus(*journal.once(Stage.WRITING, lambda: self._write(report[Stage.WRITING])))
        formats = journal.once(Stage.SURVEYING, lambda: self._choose(texts, report[Stage.SURVEYING]))
        header, offsets, size = source.header(formats, self._recipe)
        path.touch()
        with path.open("r+b") as file:
            output = Output(file, header, offsets, size, journal)
            changing = [name for name in walk.matrices if walk.tensors[name].name in formats]
            calibrated = output.locate(path, changing, source.tensors) if self._to_calibrate else {}
            others = {name: tensor for name, tensor in source.tensors.items() if name not in calibrated.values()}
            passes.write_plainly(output, others, formats, self._importances, walk.machine, report[Stage.ROUNDING])
            if not all(map(output.has, calibrated)):
                own = {name: formats[in_file] for name, in_file in calibrated.items()}
                calibration = texts.calibration[: self._to_calibrate]
                passes.write_calibrated(output, walk, calibration, own, report[Stage.CALIBRATING])
        return Result(size, source.of_matrices(formats), self._judge(path, texts, report[Stage.JUDGING]))

    def _write(self, report: Report) -> Corpus:
        return corpus.write(self._source, self._texts_needed, report)

    def _choose(self, texts: Corpus, report: Report) -> Formats:
        if not isinstance(self._choice, Budget):
            return self._choice
        survey = Survey(self._walk, texts.calibration, self._source.matrices, has_feedback=bool(self._to_calibrate))
        return self._choice.spend(survey.run(report))

    def _judge(self, path: Path, texts: Corpus, report: Report) -> Divergence | None:
        if not self._walk.graph.logits:
            return None
        return passes.judge(self._walk, Walk(read_gguf(path), self._walk.machine), texts.held_out, report)

    def _digest(self, inputs: list[Path]) -> str:
        """Of all that the output depends on."""
        files = [(status.st_size, status.st_mtime_ns) for status in map(os.stat, inputs)]
        goal = self._recipe.name if self._recipe else self._wishes.goal
        described = ascii([version("lanewise"), files, goal, self._to_calibrate, bool(self._importances)])
        return sha256(self._source.header({})[0] + described.encode()).hexdigest()

    def _costs(self, journal: Journal) -> dict[str, float]:
        """In units of the time that one text takes to go through the model."""
        is_written = self._given or Stage.WRITING in journal
        is_chosen = self._recipe or Stage.SURVEYING in journal
        calibrates = bool(self._to_calibrate)
        return {
            Stage.WRITING: 0 if is_written else 5 + 0.7 * (self._texts_needed + HELD_OUT),
            Stage.SURVEYING: 0 if is_chosen else 60 + 40 * calibrates,
            Stage.ROUNDING: 1 if calibrates else 4,
            Stage.CALIBRATING: 40 * calibrates + 3.5 * self._to_calibrate,
            Stage.JUDGING: 2.5 * HELD_OUT,
        }


def _refuse_guides(wishes: Wishes, recipe: Recipe) -> None:
    if wishes.tokens or wishes.text is not None or wishes.importances is not None:
        raise ValueError(
            f"{recipe.name} rounds nothing here to under 8 bits, so it has no use for --text, --tokens or --imatrix"
        )


def _fitted(importances: Mapping[str, Floats], source: Source) -> dict[str, Floats]:
    """A row for each of a tensor's matrices."""
    fitted = {}
    for name, given in importances.items():
        tensor = source.tensors.get(name)
        if not tensor or given.size != len(tensor.parts) * tensor.shape[-1]:
            raise ValueError(f"the importance matrix is for another model: this one has no {name!r:.60} of its size")
        fitted[name] = given.reshape(len(tensor.parts), -1)
    return fitted
