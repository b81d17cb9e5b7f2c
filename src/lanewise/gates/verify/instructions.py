"""Which CPU feature an instruction needs, read from its machine code."""

import re
from collections.abc import Iterator
from functools import cache

import capstone

_X86_PREFIXES = bytes([0x66, 0x67, 0xF0, 0xF2, 0xF3, 0x2E, 0x36, 0x3E, 0x26, 0x64, 0x65, *range(0x40, 0x50)])
_BY_NAME = {
    "gfni": "v?gf2p8.*",
    "fma": "vfn?m(add|sub).*",
    "f16c": "vcvtph2ps|vcvtps2ph",
    "bmi": "andn|bextr|blsi|blsr|blsmsk",
    "bmi2": "bzhi|mulx|pdep|pext|rorx|sarx|shlx|shrx",
    "sse3": "addsubp.|h(add|sub)p.|lddqu|mov(d|sh|sl)dup|fisttp",
    "sse4a": "extrq|insertq|movnts[sd]",
    "popcnt": "popcnt",
    "lzcnt": "lzcnt",
    "movbe": "movbe",
    "adx": "ad[co]x",
    "aes": "v?aes.*|v?pclmul.*|sha.*",
    "avx512f": "k[a-z]+",
    "avx512cd": "vplzcnt.|vpconflict.|vpbroadcastm.*",
    "avx512vbmi": "vperm([it]2)?b|vpmultishiftqb",
    "avx512vbmi2": "vpsh[lr]dv?[wdq]|vp(compress|expand)[bw]",
    "avx512bitalg": "vpopcnt.|vpshufbitqmb",
    "avx512ifma": "vpmadd52.*",
}
_ARM_BY_NAME = {
    "dotprod": r"[su]dot .*",
    "i8mm": r"(usdot|sudot|[su]+mmla) .*",
    "lse": r"(cas|swp|ld(add|clr|eor|set))\w* .*",
    "rcpc": r"ldapu?r\w* .*",
    "fullfp16": r"f(?!cvt)\w+ .*(\.[48]h|\bh\d+).*",
    "sha3": r"(eor3|bcax|xar|rax1) .*",
    "sve": r".*\bz\d+\b.*",
}
_VNNI_OPCODES = range(0x50, 0x54)


@cache
def _named(mnemonic: str) -> set[str]:
    return {feature for feature, pattern in _BY_NAME.items() if re.fullmatch(pattern, mnemonic)}


def _x86_needs(code: bytes, mnemonic: str, operands: str) -> set[str]:
    code = code.lstrip(_X86_PREFIXES)
    needs = _named(mnemonic)
    if code[0] == 0x62 or "zmm" in operands:
        return needs | {"avx512f"} | ({"avx512vnni"} if mnemonic.startswith("vpdp") else set())
    if code[0] in (0xC4, 0xC5):
        return needs | {"avx2"}  # no target has AVX without it
    return needs | ({"avx"} if code[:2] in (b"\x0f\x38", b"\x0f\x3a") else set())  # AVX implies SSSE3 and SSE4


def _x86_instructions(code: bytes) -> Iterator[tuple[str, set[str]]]:
    decoder, position = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64), 0
    while position < len(code):
        for _, size, mnemonic, operands in decoder.disasm_lite(code[position:], 0):
            yield f"{mnemonic} {operands}", _x86_needs(code[position : position + size], mnemonic, operands)
            position += size
        if not (rest := code[position : position + 15]):
            return
        # Capstone lacks VNNI's VEX form. With another opcode from its table, the length is the same.
        if rest[0] == 0xC4 and rest[1] & 0x1F == 2 and rest[3] in _VNNI_OPCODES:
            yield "vpdp", {"avxvnni"}
            position += next(decoder.disasm_lite(rest[:3] + b"\x40" + rest[4:], 0))[1]
        else:
            yield rest.hex(" "), {"an unknown extension"}
            return


def _arm_instructions(code: bytes) -> Iterator[tuple[str, set[str]]]:
    decoder = capstone.Cs(capstone.CS_ARCH_ARM64, capstone.CS_MODE_ARM)
    decoder.skipdata = True
    for _, _, mnemonic, operands in decoder.disasm_lite(code, 0):
        text = f"{mnemonic} {operands}"
        needs = {feature for feature, pattern in _ARM_BY_NAME.items() if re.fullmatch(pattern, text)}
        yield text, {"an unknown extension"} if mnemonic == ".byte" else needs


def instructions(code: bytes, is_x86: bool) -> Iterator[tuple[str, set[str]]]:
    """Each instruction's text, and what it needs beyond its architecture's baseline."""
    return _x86_instructions(code) if is_x86 else _arm_instructions(code)
