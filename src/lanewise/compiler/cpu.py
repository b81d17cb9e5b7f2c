"""What this machine can run."""

from functools import cache

from lanewise.compiler import llvm


@cache
def host_triple() -> str:
    return str(llvm.binding().get_process_triple())


@cache
def usable_features() -> frozenset[str]:
    """LLVM reads CPUID and XCR0, so a feature that the OS or a hypervisor has switched off is left out."""
    return frozenset(name for name, usable in llvm.binding().get_host_cpu_features().items() if usable)
