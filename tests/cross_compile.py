"""Fills the kernel cache for these targets, and checks every kernel's instructions. This CPU need not run them."""

import sys
from concurrent.futures import ProcessPoolExecutor

from lanewise.compiler.targets import TARGETS
from lanewise.formats import FORMATS
from lanewise.gates.verify import disassembly


def failures(name):
    targets = [TARGETS[target] for target in sys.argv[1:]]
    return (disassembly.check(FORMATS[name], targets) if name else disassembly.check_shared(targets)).failures


if __name__ == "__main__":
    with ProcessPoolExecutor() as pool:
        sys.exit("\n".join(failure for found in pool.map(failures, [None, *FORMATS]) for failure in found) or 0)
