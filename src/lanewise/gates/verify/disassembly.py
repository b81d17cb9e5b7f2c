"""Disassembly: a kernel has no instruction outside its target's features, and calls nothing."""

from collections.abc import Hashable, Sequence

from lanewise.compiler import Kernel, Target
from lanewise.compiler.targets import PORTABLE, TARGETS
from lanewise.formats import FORMATS, Format
from lanewise.gates.catalogue import engine_kernels, kernels, routes
from lanewise.gates.verify.instructions import instructions
from lanewise.gates.verify.objects import read_object
from lanewise.gates.verify.report import Report
from lanewise.kernels.multiply import multiply
from lanewise.kernels.narrow import narrow
from lanewise.kernels.panels.layout import find_layout
from lanewise.runtime.dispatch import run_plan, serve, serve_as_guest

_POORER = {"avx512": "avx2", "avxvnni": "avx2", "avx2": "portable", "i8mm": "neon", "neon": "portable"}


def faults(object_file: bytes, features: Sequence[str]) -> list[str]:
    is_x86, code, undefined = read_object(object_file)
    assert code, "the object file has no code to check"
    listing = instructions(code, is_x86)
    foreign = [
        f"`{text}` needs {', '.join(sorted(rest))}" for text, needs in listing if (rest := needs.difference(features))
    ]
    return [f"it calls {name}" for name in undefined] + foreign


def _inspect(report: Report, kernel: Kernel, target: Target, options: tuple[Hashable, ...]) -> None:
    found = faults(kernel.object_file(target, *options), target.features)
    report.expect(not found, f"{kernel.describe(target, *options)}: {'; '.join(found[:3])}")


def check(format: Format, targets: Sequence[Target]) -> Report:
    """It needs no CPU that can run them."""
    report = Report("disassembly", format.name)
    for target, layout in routes(format, targets):
        for kernel, options in kernels(target, format, layout):
            _inspect(report, kernel, target, options)
    return report


def check_shared(targets: Sequence[Target], portable: Target = PORTABLE) -> Report:
    report = Report("disassembly", "the runtime and the engine")
    for kernel in (run_plan, serve, serve_as_guest, narrow):
        _inspect(report, kernel, portable, ())
    for target in targets:
        for kernel, options in () if target.gathers else engine_kernels():
            _inspect(report, kernel, target, options)
    return report


def refute() -> Report:
    """The check must fail where a kernel is passed off as a poorer target's."""
    report, layout = Report("disassembly", "richer kernels as poorer ones"), find_layout(FORMATS["Q4_K"], "compact")
    for richer, poorer in _POORER.items():
        object_file = multiply.object_file(TARGETS[richer], layout, "int8", None)
        report.expect(faults(object_file, TARGETS[poorer].features), f"an {richer} kernel passed as {poorer}")
    report.detail = "" if report.failures else "refused, as they must be"
    return report
