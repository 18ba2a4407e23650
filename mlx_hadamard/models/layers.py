"""Routes any architecture's linear layers, embeddings and transforms through the kernels."""

import operator
from types import FunctionType, ModuleType
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
from mlx.utils import tree_flatten
from mlx_lm.models.mla import QuantizedMultiLinear
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

from .. import kernels, model_file
from ..kernels import Matrix, Rotation, Scheme, Table, affine_matrix
from ..model_file.layers import (
    HOT_BITS,
    Rotated,
    RoundsInput,
    extend,
    hot_group_size,
)
from ..model_file.trellis_layers import TrellisCoded
from ..quant.codecs.registry import packed_matrix, scheme_of
from .baseline import Edits

LINEARS = (nn.Linear, nn.QuantizedLinear)
EMBEDDINGS = (nn.Embedding, nn.QuantizedEmbedding)
EXPERTS = (SwitchLinear, QuantizedSwitchLinear)
ROTATABLE = (*LINEARS, *EMBEDDINGS, *EXPERTS)
# Where the code lies whose result a program knows.
_OWN_CODE = __file__, *(f"{x.__path__[0]}/" for x in (nn, mlx_lm, model_file))


def _stock_calls() -> tuple[object, ...]:
    """If a user has patched one of these, the mixins leave the work to their bases."""
    return (
        nn.Linear.__call__,
        nn.QuantizedLinear.__call__,
        SwitchLinear.__call__,
        QuantizedSwitchLinear.__call__,
    )


_STOCK_CALLS = _stock_calls()


def matrix_of(layer: nn.Module) -> Matrix:
    rounding = Scheme(**layer.rounding.keywords) if isinstance(layer, RoundsInput) else None
    if (scheme := scheme_of(layer)) is None:
        return Matrix(layer.weight, bias=layer.get("bias"), input_scheme=rounding)
    return packed_matrix(scheme, layer, bias=layer.get("bias"), input_scheme=rounding)


def rotation_of(layer: nn.Module) -> Rotation | None:
    return Rotation(layer.multiplier, layer.block) if "signs" in layer else None


def _table_of(layer: nn.Module) -> Table:
    hot = None
    if "hot_rows" in layer:
        scheme = Scheme(HOT_BITS, hot_group_size(layer))
        hot = (
            layer.hot_rows,
            affine_matrix(scheme, layer.hot_codes, layer.hot_steps, layer.hot_lows),
        )
    return Table(matrix_of(layer), rotation_of(layer), hot, layer.get("row_mean"))


class _Remembering(nn.Module):
    """Keeps the layer's operands, and what a back end made of them, until an array changes."""

    def table(self) -> Table:
        arrays, edits, table = self.__dict__.get("_remembered", ((), None, None))
        same = len(arrays) == len(self) and all(map(operator.is_, arrays, self.values()))
        if not same or edits.happened():
            if edits is not None:
                edits.lay_out()
            table = _table_of(self)
            self.__dict__["_remembered"] = tuple(self.values()), Edits(self.values()), table
        return table


class KernelLinear(_Remembering):
    """Mixin for a linear layer, rotated or not."""

    def __call__(self, x: mx.array) -> mx.array:
        if _stock_calls() != _STOCK_CALLS:
            return super().__call__(x)
        return self.product(x)

    def product(self, x: mx.array) -> mx.array:
        if (table := self.table()).hot or table.mean is not None:
            return kernels.unembed(x, table)
        return kernels.linear(x, table.matrix, None, table.rotation)


class KernelEmbedding(KernelLinear):
    """Mixin for an embedding, rotated or not."""

    as_linear = KernelLinear.product

    @property
    def dtype(self) -> mx.Dtype:
        return getattr(mx, self.dtype_name)  # `copy.deepcopy` cannot copy a dtype itself

    def __call__(self, x: mx.array) -> mx.array:
        return kernels.embed(x, self.table(), self.dtype)


def table_behind(call: Any) -> Table | None:
    """If `call`, a layer or an embedding's `as_linear`, is no more than the product with that."""
    if getattr(call, "__func__", None) is KernelLinear.product:
        return call.__self__.table()
    ours = type(call).__call__ is KernelLinear.__call__ and _stock_calls() == _STOCK_CALLS
    return call.table() if ours else None


class KernelExperts(_Remembering):
    """Mixin for a stack of experts, rotated or not."""

    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        if _stock_calls() != _STOCK_CALLS:
            return super().__call__(x, indices, sorted_indices=sorted_indices)
        table = self.table()
        return kernels.expert_linear(x, indices, table.matrix, table.rotation, sorted_indices)


class _UnpackedHeads(nn.Module):
    """Mixin for latent attention's small matrices. On CUDA, MLX cannot multiply them packed."""

    def __call__(self, x: mx.array, transpose: bool = True) -> mx.array:
        weight = kernels.dequantize(matrix_of(self), x.dtype)
        return x @ (weight.swapaxes(-1, -2) if transpose else weight)


def is_linear(module: nn.Module) -> bool:
    """Of any class, experts too."""
    return "weight" in module and not isinstance(module, nn.Conv1d) and module.weight.ndim > 1


def is_unpatched(kind: type) -> bool:
    calls = (vars(base)["__call__"] for base in kind.__mro__ if "__call__" in vars(base))
    return all(
        isinstance(x, FunctionType) and x.__code__.co_filename.startswith(_OWN_CODE) for x in calls
    )


def runs_only(module: nn.Module, mixin: type) -> bool:
    """Whether calling `module` runs that mixin's code, and no user's."""
    return isinstance(module, mixin) and is_unpatched(type(module))


def _underlying(layer: nn.Module) -> type:
    kind = type(layer)
    while issubclass(kind, Rotated | RoundsInput | TrellisCoded):
        kind = kind.__bases__[-1]
    return kind


def accelerate_layers(model: nn.Module, dtype: mx.Dtype) -> None:
    """Make `model` compute in `dtype` through the kernels. Matrices stay as they are stored."""
    for _, layer in model.named_modules():
        kind = _underlying(layer)  # a subclass may compute something else, so it is left alone
        if kind in LINEARS:
            extend(layer, KernelLinear)
        elif kind in EMBEDDINGS:
            extend(layer, KernelEmbedding)
            layer.dtype_name = str(dtype).rpartition(".")[2]
        elif kind in EXPERTS and getattr(layer, "global_scale", None) is None:
            extend(layer, KernelExperts)
        elif kind is QuantizedMultiLinear and kernels.on_cuda():
            extend(layer, _UnpackedHeads)
        if kernels.on_cpu():
            _widen(layer, dtype)


def remember_operands(model: nn.Module) -> None:
    """Make now what each layer would make at its first call."""
    for layer in model.modules():
        if isinstance(layer, _Remembering):
            layer.table()


def arrays_within(owner: object) -> list[mx.array]:
    seen: set[int] = set()
    pending: list[Any] = [owner]
    arrays = []
    while pending:
        value = pending.pop()
        if id(value) in seen or isinstance(value, type | ModuleType):
            continue
        seen.add(id(value))
        if isinstance(value, mx.array):
            arrays.append(value)
        elif isinstance(value, dict | list | tuple):
            pending += value.values() if isinstance(value, dict) else value
        pending += getattr(value, "__dict__", {}).values()
    return arrays


def evaluate_derived_arrays(owner: object, model: nn.Module) -> None:
    """All that `owner` holds besides the model's parameters, such as RoPE's frequencies.

    Only the thread that made a lazy array can compute it.
    """
    stored = {id(tensor) for _, tensor in tree_flatten(model.parameters())}
    mx.eval([x for x in arrays_within(owner) if id(x) not in stored])


def _widen(layer: nn.Module, dtype: mx.Dtype) -> None:
    stored = matrix_of(layer).tensors if isinstance(layer, _Remembering) else {}
    for name, value in list(layer.items()):
        floating = isinstance(value, mx.array) and mx.issubdtype(value.dtype, mx.floating)
        if floating and name not in stored:
            layer[name] = value.astype(dtype)
