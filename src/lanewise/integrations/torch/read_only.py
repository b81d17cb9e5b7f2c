"""What code gets when it reads a packed layer's `weight`, as some of transformers' models do."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


class ReadOnly(Tensor):
    """It has a shape and a dtype, and calls `make` for its values only when an operation needs them."""

    make: Callable[[], Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls, make: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype, strides: Any = None
    ) -> ReadOnly:
        tensor = Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=torch.device("cpu"))
        tensor.make = make
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ReadOnly({self.make().to(self.dtype)})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func._schema.is_mutable and any(isinstance(leaf, cls) for leaf in tree_leaves((args[0], kwargs))):
            raise RuntimeError("packed weights cannot be changed in place: make a new layer")
        args, kwargs = tree_map_only(cls, lambda each: each.make().to(each.dtype), (args, kwargs or {}))
        result = func(*args, **kwargs)
        if not func.is_view:
            return result
        # A write through a view would be lost as well.
        return tree_map_only(Tensor, lambda view: cls(lambda: view, view.shape, view.dtype, view.stride()), result)
