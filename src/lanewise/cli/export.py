"""`lanewise export`."""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from lanewise.cli.terminal import printable
from lanewise.compiler.targets import choose_target, find_target
from lanewise.formats import find_format
from lanewise.integrations import export as exporter
from lanewise.kernels.panels.layout import find_layout


def export(
    *,
    format: str,
    output: Annotated[Path, Parameter(alias="-o")],
    target: str | None = None,
    layout: Literal["compact", "expanded"] = "compact",
) -> None:
    """Write one format's kernels as an object file and a header, for C and C++.

    Args:
        format: Such as IQ3_S.
        output: The folder to write them to.
        target: The instruction set, which this CPU need not have. By default, the best that it has.
        layout: For packed matrices. Expanded takes more memory, and skips the codebook.
    """
    chosen = choose_target() if target is None else find_target(target)
    for path in exporter.export(find_layout(find_format(format), layout), chosen, output):
        print(printable(str(path)))
