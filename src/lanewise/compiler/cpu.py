"""What this machine can run."""

import ctypes
import sys
from functools import cache

from lanewise.compiler import llvm

_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20
_PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE = 43


@cache
def triple(architecture: str | None = None) -> str:
    """This process's triple; or for another architecture, Linux's, whose code can be inspected but not run."""
    host = str(llvm.binding().get_process_triple()).replace("arm64-", "aarch64-")
    return host if host.startswith(architecture or "") else f"{architecture}-unknown-linux-gnu"


@cache
def usable_features() -> frozenset[str]:
    if triple().startswith("aarch64"):
        # LSE is compulsory from Armv8.1, and the dot products came after that.
        return frozenset({"neon", "dotprod", "lse"} if _has_arm_dot_product() else {"neon"})
    # LLVM reads CPUID and XCR0, so a feature that the OS or a hypervisor has switched off is left out.
    return frozenset(name for name, usable in llvm.binding().get_host_cpu_features().items() if usable)


def _has_arm_dot_product() -> bool:
    """LLVM's list of the host's features leaves it out."""
    if sys.platform == "win32":
        return bool(ctypes.windll.kernel32.IsProcessorFeaturePresent(_PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE))
    if sys.platform == "linux":
        return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(_AT_HWCAP)) & _HWCAP_ASIMDDP)
    return sys.platform == "darwin"  # every Mac with an Arm CPU has it
