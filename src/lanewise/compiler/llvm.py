"""LLVM itself: turns IR into an object file, and loads object files into this process."""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from lanewise.compiler import windows
from lanewise.compiler.emitter import ENTRY_POINT

lock = threading.RLock()  # LLVM's global context is not thread-safe
if hasattr(os, "register_at_fork"):  # a child must not start with another thread's compilation half done
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


class Machine(NamedTuple):
    """A generic CPU plus explicit features: a CPU's name would bring in instructions that nobody checked for."""

    triple: str
    features: tuple[str, ...]
    tuning: tuple[str, ...] = ()  # preferences among those features' instructions

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0]

    @property
    def is_windows(self) -> bool:
        return "windows" in self.triple


@cache
def binding() -> Any:
    """Imported on first use, because loading LLVM takes longer than the rest of `import lanewise`."""
    import llvmlite.binding

    llvmlite.binding.initialize_all_targets()
    llvmlite.binding.initialize_all_asmprinters()
    return llvmlite.binding


def _target_machine(machine: Machine) -> Any:
    return (
        binding()
        .Target.from_triple(windows.triple(machine.architecture) if machine.is_windows else machine.triple)
        .create_target_machine(
            cpu="generic",
            features=",".join("+" + feature for feature in (*machine.features, *machine.tuning)),
            opt=2,
            reloc="pic",
            codemodel="default",
        )
    )


@contextmanager
def _source_order() -> Iterator[None]:
    """LLVM's reordering spills registers in long kernels. The options are global, and Numba shares them."""

    def switch(state: str) -> None:
        for option in ("enable-misched", "x86-machine-combiner"):
            binding().set_option("lanewise", f"-{option}={state}")

    switch("false")
    try:
        yield
    finally:
        switch("true")


def compile_object(ir: str, machine: Machine) -> bytes:
    with lock:
        llvm, target_machine = binding(), _target_machine(machine)
        module = llvm.parse_assembly(ir + windows.support(machine.architecture) if machine.is_windows else ir)
        module.triple, module.data_layout = target_machine.triple, str(target_machine.target_data)
        module.verify()
        # Kernels are written as they should run, so all they need is their variables moved into registers.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.run(module, llvm.create_pass_builder(target_machine, llvm.create_pipeline_tuning_options()))
        with _source_order():
            return bytes(target_machine.emit_object(module))


def load_object(code: bytes, machine: Machine) -> int:
    """Returns the kernel's address, which stays valid until the process ends."""
    with lock:
        llvm = binding()
        # llvmlite's memory manager keeps code and constants together. LLVM's can put them out of each other's reach.
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine(machine), use_lmm=True)
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        # Never freed: the pool's threads may still be running this code while the interpreter shuts down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
        return int(engine.get_function_address(ENTRY_POINT))
