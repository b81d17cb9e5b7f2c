"""Runs a script here, and every plan that it runs on Bochs's Tiger Lake, which has AVX-512.

    LANEWISE_TARGET=avx512 python tests/bochs/run.py SCRIPT [ARGUMENT...]

The guest has no OS. It is given this process's pages as it faults on them, and its changes are copied back.
"""

import ctypes
import io
import os
import re
import runpy
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from elftools.elf.elffile import ELFFile

from lanewise.compiler import cpu, llvm
from lanewise.compiler.targets import PORTABLE
from lanewise.compiler.targets.avx512 import Avx512
from lanewise.runtime import plan
from lanewise.runtime.dispatch import run_plan

PAGE, LARGE_PAGE = 1 << 12, 1 << 21
FUNCTION, GFNI_ERROR, TABLES, TABLES_SIZE, FRAMES = 0x600, 0x608, 0x10000, 128 * PAGE, 0x180000
GUEST_END = 2 * LARGE_PAGE  # nothing of the host's lies this low
SETTINGS = """
cpu: model=tigerlake, reset_on_triple_fault=0
floppya: 1_44=boot, status=inserted
ata0-master: type=disk, path=disk
boot: floppy
magic_break: enabled=1
display_library: term, options=hideIPS
panic: action=fatal
log: log
"""


def host_page(address):
    return np.frombuffer((ctypes.c_char * PAGE).from_address(address), np.uint8)


def mapping(tables, address, frame, size):
    """The words that map a page of this size. `tables` has where each page table is, and gains any new ones."""
    table, shift = TABLES, 39
    while 1 << shift > size:
        below = tables.setdefault((shift, address >> shift), TABLES + (len(tables) + 1) * PAGE)
        assert below < TABLES + TABLES_SIZE, "the call has touched more regions than the guest has tables for"
        yield table + (address >> shift & 511) * 8, below | 3
        table, shift = below, shift - 9
    yield table + (address >> shift & 511) * 8, frame | (3 if size == PAGE else 0x83)


class Guest:
    def __init__(self, folder):
        names = "FUNCTION", "GFNI_ERROR", "TABLES", "TABLES_SIZE", "FRAMES"
        symbols = [f"--defsym={name}={globals()[name]}" for name in names]
        subprocess.run(["as", *symbols, Path(__file__).with_name("guest.s"), "-o", folder / "boot.o"], check=True)
        subprocess.run(["ld", "-Ttext=0x7C00", "-e0", "--oformat=binary", "boot.o", "-oboot"], cwd=folder, check=True)
        (folder / "settings").write_text(SETTINGS)
        self.folder, self.disk = folder, (folder / "disk").open("wb", buffering=0)
        self.disk.truncate(16 * 63 * 512)  # one cylinder
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "bufsize": 0}
        self.bochs = subprocess.Popen(["bochs", "-qf", "settings"], cwd=folder, **pipes)
        self.answer()
        self.ask("continue")
        self.gfni_error = int(self.read(GFNI_ERROR, 1)[0])

    def answer(self):
        text = b""
        while not re.search(rb"<bochs:\d+> $", text):
            if not (more := self.bochs.stdout.read(PAGE)):
                sys.exit(f"Bochs stopped:\n{text.decode(errors='replace')}")
            text += more
        return text.decode(errors="replace")

    def ask(self, command):
        self.bochs.stdin.write(f"{command}\n".encode())
        return self.answer()

    def read(self, address, size):
        self.ask(f'writemem "dump" {address} {size}')
        return np.fromfile(self.folder / "dump", np.uint8)

    def send(self, page, words):
        """Returns the address at which the guest then faults, or None once its call has returned."""
        os.pwrite(self.disk.fileno(), page.ljust(PAGE, b"\0") + np.array([*words, (0, 0)], "<u8").tobytes(), 0)
        self.ask("continue")
        address = int(re.search(r"CR2=.*?(0x\w+)", self.ask("creg"))[1], 16)
        return None if address == FRAMES else address

    def call(self, function, arguments):
        """The arguments take the first frame, and the host's pages those after it."""
        tables, pages = {}, {}
        own = [word for start in range(0, GUEST_END, LARGE_PAGE) for word in mapping(tables, start, start, LARGE_PAGE)]
        fault = self.send(arguments, [(FUNCTION, function), *own])
        while fault is not None:
            start, frame = fault - fault % PAGE, FRAMES + (len(pages) + 1) * PAGE
            assert frame + 2 * PAGE <= GUEST_END, "the call has touched more memory than the guest has"
            pages[start] = host_page(start).copy()
            fault = self.send(pages[start].tobytes(), mapping(tables, start, frame, PAGE))
        frames = self.read(FRAMES + PAGE, len(pages) * PAGE).reshape(-1, PAGE)
        for (start, before), after in zip(pages.items(), frames, strict=True):
            # Only what it changed: Python has gone on using the rest of the page.
            host_page(start)[before != after] = after[before != after]

    def mend(self, code):
        """Bochs 2.7 inverts every bit of `vgf2p8affineqb`'s result, so this inverts the constant that it adds."""
        (path := self.folder / "kernel.o").write_bytes(code)
        listing = subprocess.run(["objdump", "-dw", path], capture_output=True, text=True, check=True).stdout
        start, mended = ELFFile(io.BytesIO(code)).get_section_by_name(".text")["sh_offset"], bytearray(code)
        for offset, encoding in re.findall(r"(\w+):\t(.*)\tvgf2p8affineqb", listing):
            mended[start + int(offset, 16) + len(encoding.split()) - 1] ^= self.gfni_error
        return bytes(mended)


def main():
    os.environ |= {"TERM": "vt100", "LANEWISE_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        guest, load = Guest(Path(folder)), llvm.load_object
        try:
            llvm.load_object = lambda code, machine: load(
                guest.mend(code) if "gfni" in machine.features else code, machine
            )
            cpu.usable_features = lambda: frozenset(Avx512.features)
            plan._runner = lambda: partial(guest.call, run_plan.address(PORTABLE))
            del sys.argv[0]
            runpy.run_path(sys.argv[0], run_name="__main__")
        finally:
            guest.bochs.kill()


if __name__ == "__main__":
    main()
