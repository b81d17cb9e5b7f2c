"""Reads an object file of Linux (ELF), Windows (COFF) or macOS (Mach-O)."""

import io
import struct
from typing import NamedTuple

from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

_MACH_O_X86, _LC_SYMTAB, _LC_SEGMENT_64, _N_TYPE = 0x01000007, 0x2, 0x19, 0x0E
_COFF_X86 = 0x8664


class ObjectFile(NamedTuple):
    is_x86: bool
    code: bytes
    undefined: list[str]  # the symbols that it needs from elsewhere


def read_object(data: bytes) -> ObjectFile:
    if data.startswith(b"\x7fELF"):
        return _read_elf(data)
    return _read_mach_o(data) if data.startswith(b"\xcf\xfa\xed\xfe") else _read_coff(data)


def _read_elf(data: bytes) -> ObjectFile:
    elf = ELFFile(io.BytesIO(data))
    symbols, text = elf.get_section_by_name(".symtab"), elf.get_section_by_name(".text")
    assert isinstance(symbols, SymbolTableSection)
    undefined = [symbol.name for symbol in symbols.iter_symbols() if symbol.name and symbol["st_shndx"] == "SHN_UNDEF"]
    return ObjectFile(elf["e_machine"] == "EM_X86_64", text.data() if text else b"", undefined)


def _read_mach_o(data: bytes) -> ObjectFile:
    cpu, commands = struct.unpack_from("<4xI8xI", data)
    position, code, undefined = 32, b"", []
    for _ in range(commands):
        command, command_size = struct.unpack_from("<II", data, position)
        if command == _LC_SEGMENT_64:
            for name, size, start in struct.iter_unpack("<16s24xQI28x", data[position + 72 : position + command_size]):
                code += data[start : start + size] if _text(name) == "__text" else b""
        elif command == _LC_SYMTAB:
            table, count, strings = struct.unpack_from("<8xIII", data, position)
            symbols = struct.iter_unpack("<IB11x", data[table : table + 16 * count])
            undefined = [_text(data[strings + name :]) for name, kind in symbols if not kind & _N_TYPE]
        position += command_size
    return ObjectFile(cpu == _MACH_O_X86, code, undefined)


def _read_coff(data: bytes) -> ObjectFile:
    cpu, section_count, position, symbol_count = struct.unpack_from("<HH4xII", data)
    sections = struct.iter_unpack("<8s8xII16x", data[20 : 20 + 40 * section_count])
    code = b"".join(data[start : start + size] for name, size, start in sections if _text(name) == ".text")
    strings, undefined = position + 18 * symbol_count, []
    while position < strings:
        name, section, extra_records = struct.unpack_from("<8s4xh3xB", data, position)
        if section == 0:
            is_long = name.startswith(bytes(4))
            undefined.append(_text(data[strings + int.from_bytes(name[4:], "little") :] if is_long else name))
        position += 18 * (1 + extra_records)
    return ObjectFile(cpu == _COFF_X86, code, undefined)


def _text(data: bytes) -> str:
    return data.partition(b"\0")[0].decode()
