"""What this machine can run."""

import ctypes
import sys
from functools import cache
from typing import NamedTuple

from lanewise.compiler import llvm


class _ArmFeature(NamedTuple):
    """What each system calls it."""

    auxiliary_entry: int  # on Linux, AT_HWCAP or AT_HWCAP2
    bit: int
    on_windows: int
    on_macos: bytes


_DOT_PRODUCT = _ArmFeature(16, 20, 43, b"hw.optional.arm.FEAT_DotProd")
_INT8_MATRICES = _ArmFeature(26, 13, 66, b"hw.optional.arm.FEAT_I8MM")


@cache
def triple(architecture: str | None = None) -> str:
    """This process's triple; or for another architecture, Linux's, whose code can be inspected but not run."""
    host = str(llvm.binding().get_process_triple()).replace("arm64-", "aarch64-")
    return host if host.startswith(architecture or "") else f"{architecture}-unknown-linux-gnu"


@cache
def usable_features() -> frozenset[str]:
    if triple().startswith("aarch64"):
        # LSE is compulsory from Armv8.1, and the dot products came after that.
        found = {"neon", "dotprod", "lse"} if _has(_DOT_PRODUCT) else {"neon"}
        return frozenset(found | {"i8mm"} if _has(_INT8_MATRICES) else found)
    # LLVM reads CPUID and XCR0, so a feature that the OS or a hypervisor has switched off is left out.
    return frozenset(name for name, usable in llvm.binding().get_host_cpu_features().items() if usable)


def _has(feature: _ArmFeature) -> bool:
    """LLVM's list of the host's features leaves these out."""
    if sys.platform == "win32":
        return bool(ctypes.windll.kernel32.IsProcessorFeaturePresent(feature.on_windows))
    if sys.platform == "linux":
        return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(feature.auxiliary_entry)) >> feature.bit & 1)
    if sys.platform == "darwin":
        # Every Mac with an Arm CPU has dot products, though an old system has no name for them.
        found, size, no_size = ctypes.c_int(feature is _DOT_PRODUCT), ctypes.c_size_t(4), ctypes.c_size_t(0)
        ctypes.CDLL(None).sysctlbyname(feature.on_macos, ctypes.byref(found), ctypes.byref(size), None, no_size)
        return bool(found.value)
    return False
