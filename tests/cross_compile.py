"""Checks the instructions and undefined symbols of kernels that this machine need not be able to run.

With the names of targets, it checks all their kernels, which also fills the kernel cache. With none, it checks the
objects of Windows and macOS, for x86-64 and Arm.
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from copy import copy
from functools import partial
from itertools import product

from lanewise.compiler import Target
from lanewise.compiler.targets import TARGETS
from lanewise.formats import FORMATS
from lanewise.gates.verify import disassembly
from lanewise.integrations.export import object_file
from lanewise.kernels.panels.layout import find_layout

SYSTEMS = "pc-windows-msvc", "apple-macosx"
SAMPLE_FORMATS = "IQ3_S", "Q4_K", "Q8_0", "F16"  # a codebook, large and small blocks, and floats


def check_format(name, targets):
    return disassembly.check(FORMATS[name], targets).failures


def check_shared(targets):
    return disassembly.check_shared(targets).failures


def built_for(target, triple):
    moved = copy(target)
    moved.machine = target.machine._replace(triple=triple)
    return moved


def check_system(system, name):
    triple = f"{TARGETS[name].architecture}-{system}"
    target = built_for(TARGETS[name], triple)
    failures = disassembly.check_shared([target], portable=built_for(Target(), triple)).failures
    for format in SAMPLE_FORMATS:
        failures += check_format(format, [target])
    failures += disassembly.faults(object_file(find_layout(FORMATS["Q4_K"], "compact"), target), target.features)
    return [f"{triple}: {failure}" for failure in failures]


if __name__ == "__main__":
    if targets := [TARGETS[name] for name in sys.argv[1:]]:
        jobs = [partial(check_shared, targets), *(partial(check_format, name, targets) for name in FORMATS)]
    else:
        jobs = [partial(check_system, *each) for each in product(SYSTEMS, ("avx2", "neon"))]
    with ProcessPoolExecutor() as pool:
        running = [pool.submit(job) for job in jobs]
        sys.exit("\n".join(failure for job in running for failure in job.result()) or 0)
