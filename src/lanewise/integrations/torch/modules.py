"""`Linear`, `Embedding` and `Experts`."""

from typing import Any

import torch
from torch import Tensor, nn

from lanewise.integrations.torch import operators, products
from lanewise.integrations.torch.operators import is_watched
from lanewise.integrations.torch.read_only import ReadOnly
from lanewise.integrations.torch.weights import Weights
from lanewise.ops.arguments import check_matrix, check_stack
from lanewise.ops.matrix import Matrix
from lanewise.ops.moe import check_fit
from lanewise.ops.precisions import check_precision

_SUFFIXES = "", "_format", "_scale"


class _Packed(nn.Module):
    """A module whose weights are not parameters, but are in its `state_dict` all the same."""

    like: Tensor  # empty: it follows `.to(dtype)`

    def __init__(self, **packed: Weights) -> None:
        super().__init__()
        self.packed = packed
        self.register_buffer("like", torch.empty(0), persistent=False)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={weights.matrix}" for name, weights in self.packed.items())

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name, weights in self.packed.items():
            destination.update({prefix + name + suffix: tensor for suffix, tensor in weights.save().items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        *_, missing, _, errors = rest
        others = dict(state_dict)
        for name, weights in self.packed.items():
            keys = [prefix + name + suffix for suffix in _SUFFIXES]
            found = [others.pop(key) for key in keys if key in others]
            missing += [key for key in keys if key not in state_dict]
            if len(found) == len(keys):
                try:
                    weights.load(*found)
                except (TypeError, ValueError) as error:
                    errors.append(f"cannot load the packed weights {keys[0]}: {error}")
            elif found:
                errors.append(f"packed weights need all of {', '.join(keys)}: load floats before quantising")
        super()._load_from_state_dict(others, prefix, *rest)


class _OneMatrix(_Packed):
    def __init__(self, matrix: Matrix | Weights) -> None:
        check_matrix(matrix.matrix if isinstance(matrix, Weights) else matrix, "matrix")
        super().__init__(weight=matrix if isinstance(matrix, Weights) else Weights(matrix))

    @property
    def matrix(self) -> Matrix:
        return self.packed["weight"].matrix

    @property
    def weight(self) -> Tensor:
        """Read-only, and dequantised anew for each operation on it."""
        return ReadOnly(self.packed["weight"].dequantize, self.matrix.shape, self.like.dtype)


class Linear(_OneMatrix):
    """`x @ matrix.T + bias`, in the dtype of `x`: float32, bfloat16 or float16.

    Args:
        matrix: the weights, `[out_features, in_features]`.
        bias: floats, `[out_features]`. It has a gradient only if it is a parameter that asks for one.
        precision: "int8" or "float", as for `lanewise.linear`.
    """

    def __init__(self, matrix: Matrix | Weights, bias: Tensor | None = None, *, precision: str | None = None) -> None:
        super().__init__(matrix)
        self.out_features, self.in_features = self.matrix.shape
        if precision == "fixed":
            raise ValueError("a Linear's precision is 'int8' or 'float': only lanewise.linear has 'fixed'")
        if precision is not None:
            check_precision(self.packed["weight"].first.layout.format, precision)
        if bias is not None:
            if not (isinstance(bias, Tensor) and bias.is_floating_point()):
                raise TypeError(f"bias must be a tensor of floats, not {getattr(bias, 'dtype', bias)!r:.40}")
            if bias.shape != (self.out_features,):
                raise ValueError(f"bias has shape {tuple(bias.shape)}, but the matrix has {self.out_features} rows")
            bias = bias if isinstance(bias, nn.Parameter) else nn.Parameter(bias, requires_grad=False)
        self.bias, self.precision = bias, precision
        self.columns: Tensor | None = None  # the order in which the matrix takes its inputs, if not their own

    def forward(self, x: Tensor) -> Tensor:
        weights, bias = self.packed["weight"], self.bias
        if self.columns is not None:
            x = x.index_select(-1, self.columns)
        if is_watched(x) or (bias is not None and bias.requires_grad and torch.is_grad_enabled()):
            return operators.linear(x, weights.handle, bias, self.out_features, self.precision)  # type: ignore[no-any-return]
        return products.linear(x, weights, bias, self.precision)


class Embedding(_OneMatrix):
    """Looks up rows of a matrix, and multiplies them by `factor`. Only those rows are dequantised."""

    def __init__(self, matrix: Matrix | Weights, factor: float = 1.0) -> None:
        super().__init__(matrix)
        (self.num_embeddings, self.embedding_dim), self.factor = self.matrix.shape, factor

    def forward(self, ids: Tensor) -> Tensor:
        weights = self.packed["weight"]
        if is_watched(ids):
            rows: Tensor = operators.embedding(ids, weights.handle, self.embedding_dim)
        else:
            rows = products.embedding(ids, weights)
        rows = rows.to(self.like.dtype)
        return rows if self.factor == 1 else rows * rows.new_tensor(self.factor)


class Experts(_Packed):
    """`lanewise.moe` over three stacks, called as transformers calls a layer's experts."""

    def __init__(self, gate: Matrix | Weights, up: Matrix | Weights, down: Matrix | Weights) -> None:
        given = {"gate": gate, "up": up, "down": down}
        check_fit(*(check_stack(w.matrix if isinstance(w, Weights) else w, name) for name, w in given.items()))
        super().__init__(**{f"{name}_proj": w if isinstance(w, Weights) else Weights(w) for name, w in given.items()})
        self.num_experts, self.out_features, _ = down.shape

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        inputs, (gate, up, down) = (hidden_states, top_k_index, top_k_weights), self.packed.values()
        if is_watched(hidden_states) or is_watched(top_k_weights):
            return operators.experts(*inputs, gate.handle, up.handle, down.handle, self.out_features)  # type: ignore[no-any-return]
        return products.experts(*inputs, gate, up, down)
