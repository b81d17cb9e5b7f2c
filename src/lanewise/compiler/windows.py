"""What an object file needs to stand alone on Windows.

Windows grows a stack by one guard page at a time, so a function with a large frame must first touch each page in turn.
LLVM calls the C library for that, and will not do it inline. So each object has its own copy of that function, as
machine code, because llvmlite cannot assemble for another architecture.
"""

from lanewise.compiler.emitter import SYSTEM_ATTRIBUTES, byte_array

STACK_PROBES = {
    "x86_64": (
        "___chkstk_ms",  # rax has the frame's size
        "51"  # push rcx
        "50"  # push rax
        "4889e1"  # mov rcx, rsp
        "4881e900100000"  # again: sub rcx, 4096
        "8401"  # test [rcx], al
        "482d00100000"  # sub rax, 4096
        "77ef"  # ja again
        "58"  # pop rax
        "59"  # pop rcx
        "c3",  # ret
    ),
    "aarch64": (
        "__chkstk",  # x15 has a sixteenth of the frame's size
        "f0030091"  # mov x16, sp
        "11120fcb"  # sub x17, x16, x15, lsl 4
        "100640d1"  # again: sub x16, x16, 4096
        "1f0240f9"  # ldr xzr, [x16]
        "1f0211eb"  # cmp x16, x17
        "a8ffff54"  # b.hi again
        "c0035fd6",  # ret
    ),
}


def triple(architecture: str) -> str:
    """MinGW's has the same calling convention and object format as MSVC's, which would also ask for `_fltused`."""
    return f"{architecture}-pc-windows-gnu"


def support(architecture: str) -> str:
    """IR to add to a module: the probe, and the unwind tables that the calling convention demands."""
    name, code = STACK_PROBES[architecture]
    return f"""
define internal void @{name}() naked nounwind prologue {byte_array(bytes.fromhex(code))} {{ unreachable }}
attributes {SYSTEM_ATTRIBUTES} = {{ uwtable }}"""
