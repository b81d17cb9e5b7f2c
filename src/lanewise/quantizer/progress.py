"""How far a job has got."""

from collections.abc import Callable, Mapping
from itertools import accumulate

type Report = Callable[[float], None]  # takes the share of a stage that is done
type Show = Callable[[str, float], None]  # takes the stage's name, and the share of the whole job


def reports(costs: Mapping[str, float], show: Show) -> dict[str, Report]:
    """For stages that run in this order, and take this long beside each other."""
    total = sum(costs.values())

    def report_for(stage: str, end: float) -> Report:
        return lambda done: show(stage, (end - costs[stage] * (1 - done)) / total)

    return {stage: report_for(stage, end) for stage, end in zip(costs, accumulate(costs.values()), strict=True)}
