"""Mutations: formats declared wrongly on purpose. One that passes shows that the other checks are blind to it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lanewise.compiler import Target
from lanewise.formats import FORMATS, BlockFormat
from lanewise.gates.verify.parity import Trial
from lanewise.gates.verify.report import Report

Mutation = Callable[[Any], dict[str, Any]]  # from a format, the fields to replace


def _high_bits_from_the_next_index(format: Any) -> dict[str, Any]:
    indices = format.weights.indices.copy()
    indices[:, 8] = np.roll(indices[:, 8], -1)
    return {"weights": replace(format.weights, indices=indices)}


def _signs_a_byte_late(format: Any) -> dict[str, Any]:
    return {"weights": replace(format.weights, signs=format.weights.signs + 8)}


def _scale_nibbles_swapped(format: Any) -> dict[str, Any]:
    return {"scales": replace(format.scales, bits=format.scales.bits ^ 4)}


def _mins_dropped(format: Any) -> dict[str, Any]:
    return {"mins": replace(format.mins, step=0)}


MUTATIONS: dict[str, dict[str, Mutation]] = {
    "IQ3_S": {"high index bits broken": _high_bits_from_the_next_index},
    "IQ2_S": {"sign offset shifted": _signs_a_byte_late, "scale nibbles swapped": _scale_nibbles_swapped},
    "Q4_K": {"mins dropped": _mins_dropped},
}


def hunt(name: str, description: str, mutation: Mutation, targets: Sequence[Target], seed: int) -> Report:
    """Every target and layout must catch it by its own products."""
    report, original = Report("mutation", f"{name}, {description}"), FORMATS[name]
    assert isinstance(original, BlockFormat)
    try:
        trial = Trial(replace(original, name=report.subject, **mutation(original)), name, targets, seed)
    except AssertionError:
        return replace(report, cases=1, detail="caught by a compile-time assertion")
    cases = {
        case[:2]: case
        for case in trial.cases()
        if case.precision == "int8" and case.tokens.stop - case.tokens.start > 9
    }
    for route, case in cases.items():
        found = Report("parity", report.subject)
        trial.run(case._replace(rows=slice(0, 37)), found)
        report.expect(found.failures, f"it survived on {route}")
    report.detail = "" if report.failures else "caught by parity"
    return report


def check(name: str, targets: Sequence[Target], seed: int) -> Iterator[Report]:
    return (hunt(name, *mutation, targets, seed) for mutation in MUTATIONS.get(name, {}).items())
