"""Matrix products as a ggml graph on the CPU back end: the way llama.cpp itself reaches its kernels."""

import ctypes
from collections.abc import Sequence
from ctypes import c_bool, c_int, c_size_t, c_void_p
from functools import partial

import numpy as np
from numpy.typing import NDArray

from lanewise.files.tensor_types import TYPE_IDS
from lanewise.gates.peers.library import Library
from lanewise.gates.speed.timing import best_time
from lanewise.gates.weights import Weights

_NAME_SIZE = 64  # in a ggml_tensor; `extra` follows the name


class _ContextOptions(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


class _Arena:
    """A ggml context, and the buffer that holds its tensors' data."""

    def __init__(self, ggml: Library, tensors: int) -> None:
        self.ggml, self.buffer = ggml, None
        self.context = ggml.call("ggml_init", _ContextOptions((1 << 20) + 2048 * tensors, None, True))

    def tensor(self, format: str, rows: int, cols: int) -> int:
        return int(self.ggml.call("ggml_new_tensor_2d", self.context, TYPE_IDS[format], cols, rows))

    def allocate(self, buffer_type: int) -> None:
        self.buffer = self.ggml.call("ggml_backend_alloc_ctx_tensors_from_buft", self.context, buffer_type)
        if not self.buffer:
            raise MemoryError("ggml could not allocate its tensors")

    def fill(self, tensor: int, array: NDArray[np.generic]) -> None:
        array = np.ascontiguousarray(array)
        self.ggml.call("ggml_backend_tensor_set", tensor, array.ctypes.data, 0, array.nbytes)

    def free(self) -> None:
        self.ggml.call("ggml_backend_buffer_free", self.buffer)
        self.ggml.call("ggml_free", self.context)


class Product:
    """One route of a build: plain, or with its run-time repacking."""

    def __init__(self, ggml: Library, repack: bool) -> None:
        self.ggml, self.repack = ggml, repack
        self.backend, self.plain_type = ggml.call("ggml_backend_cpu_init"), ggml.call("ggml_backend_cpu_buffer_type")
        self._arenas: list[_Arena] = []  # the weights', then the graph's

    def _free(self, keep: int) -> None:
        while len(self._arenas) > keep:
            self._arenas.pop().free()

    def _repacking_types(self) -> list[int]:
        registry = self.ggml.call("ggml_backend_cpu_reg")
        address = self.ggml.call("ggml_backend_reg_get_proc_address", registry, b"ggml_backend_dev_get_extra_bufts")
        device = self.ggml.call("ggml_backend_reg_dev_get", registry, 0)
        types, found = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)(device), list[int]()
        while types[len(found)]:
            found.append(types[len(found)])
        return found

    def load(self, matrices: Sequence[Weights]) -> bool:
        """Returns whether this route has kernels for them."""
        ggml, in_buffer = self.ggml, self.repack and not self.ggml.is_ik
        self._free(keep=0)
        type_names = (ggml.call("ggml_type_name", TYPE_IDS[w.format], result=ctypes.c_char_p) for w in matrices)
        if any((name or b"").decode().upper() != w.format for name, w in zip(type_names, matrices, strict=True)):
            return False
        for buffer_type in self._repacking_types() if in_buffer else [self.plain_type]:
            self._arenas.append(arena := _Arena(ggml, len(matrices)))
            self._weights = [(arena.tensor(w.format, w.rows, w.cols), w) for w in matrices]
            arena.allocate(buffer_type)
            names = (ggml.call("ggml_get_name", tensor) for tensor, _ in self._weights)
            if not in_buffer or all(c_void_p.from_address(name + _NAME_SIZE).value for name in names):
                for tensor, weights in self._weights:
                    arena.fill(tensor, weights.raw)
                    if self.repack and ggml.is_ik:
                        ggml.call("iqk_repack_tensor", tensor)
                return True
            self._free(keep=0)
        return False

    def prepare(self, inputs: dict[int, NDArray[np.float32]], threads: int) -> None:
        """`inputs` has the activations for each number of columns."""
        ggml = self.ggml
        self._free(keep=1)
        self._arenas.append(arena := _Arena(ggml, len(self._weights) + len(inputs)))
        tensors = {cols: arena.tensor("F32", len(x), cols) for cols, x in inputs.items()}
        graph = ggml.call("ggml_new_graph_custom", arena.context, 4 * len(self._weights) + 64, False)
        self._outputs = []
        for tensor, weights in self._weights:
            output = ggml.call("ggml_mul_mat", arena.context, tensor, tensors[weights.cols])
            ggml.call("ggml_build_forward_expand", graph, output)
            self._outputs.append((output, (len(inputs[weights.cols]), weights.rows)))
        arena.allocate(self.plain_type)
        for cols, x in inputs.items():
            arena.fill(tensors[cols], x)
        ggml.call("ggml_backend_cpu_set_n_threads", self.backend, threads)
        self._run = partial(ggml.function("ggml_backend_graph_compute", c_int), c_void_p(self.backend), c_void_p(graph))

    def first_result(self) -> NDArray[np.float32]:
        if status := self._run():
            raise RuntimeError(f"ggml failed to compute the graph, with status {status}")
        tensor, shape = self._outputs[0]
        result = np.empty(shape, np.float32)
        self.ggml.call("ggml_backend_tensor_get", tensor, result.ctypes.data, 0, result.nbytes)
        return result

    def kernel(self) -> str:
        tensor = self._weights[0][0]
        stored_as = self.ggml.call("ggml_type_name", c_int.from_address(tensor).value, result=ctypes.c_char_p)
        buffer = self.ggml.call("ggml_backend_buffer_name", self._arenas[0].buffer, result=ctypes.c_char_p)
        return f"ggml_mul_mat on {stored_as.decode()} in a {buffer.decode()} buffer"

    def time(self) -> float:
        return best_time(self._run)
