"""An object file for a linker: functions with C's calling convention, over private copies of kernels."""

from collections.abc import Callable, Hashable, Mapping

from lanewise.compiler import llvm
from lanewise.compiler.emitter import Emitter, tracing
from lanewise.compiler.kernel import Kernel
from lanewise.compiler.memory import Pointer
from lanewise.compiler.targets import Target
from lanewise.compiler.types import I64
from lanewise.compiler.values import Value


class Library:
    def __init__(self) -> None:
        self._module = Emitter()

    def include(self, kernel: Kernel, target: Target, *options: Hashable) -> Pointer:
        """The address of the kernel within the library."""
        name = f"{kernel.name}.{self._module.name()}"
        with tracing(self._module):
            kernel.emit(target, *options)
        self._module.end_kernel(name, "internal")
        return Pointer(f"@{name}")

    def export(self, name: str, parameters: Mapping[str, bool], body: Callable[..., Value]) -> None:
        """`parameters` says of each whether it is a pointer or an int64. `body` takes them, and returns an int64."""
        given = {key: Pointer(f"%{key}") if pointer else Value(I64, f"%{key}") for key, pointer in parameters.items()}
        with tracing(self._module):
            result = body(**given)
        self._module.end_function(f"i64 @{name}({', '.join(map(str, given.values()))})", str(result))

    def object_file(self, target: Target) -> bytes:
        return llvm.compile_object(self._module.text(), target.machine)
