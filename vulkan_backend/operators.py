"""The operator table: what the delegate takes, and in which forms.

Arguments are encoded from each operator's schema, so adding an operator is adding its name.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from serialization.size_arithmetic import INTEGER
from serialization.vk.operator_names import full_names

Arguments = Mapping[str, Any]
DEQUANTISE = "torchao.dequantize_affine.default"


@dataclass(frozen=True)
class Limit:
    """A form that stays on the CPU. `applies` sees fake tensors and literals by schema name."""

    reason: str
    applies: Callable[[Arguments], bool]


@dataclass(frozen=True)
class OperatorEntry:
    name: str
    family: str
    limits: tuple[Limit, ...] = ()


def _masks(indices: Iterable[Any]) -> list[Any]:
    return [i for i in indices if i is not None and i.dtype in (torch.bool, torch.uint8)]


def _writes_many_through_mask(args: Arguments) -> bool:
    if not _masks(args["indices"]):
        return False
    return len(args["indices"]) != 1 or args["accumulate"] or args["values"].dim() != 0


def _reads_foreign_storage(args: Arguments) -> bool:
    tensor = args["self"]
    return not tensor.is_contiguous() or bool(tensor.storage_offset() != 0)


def _floats_only(argument: str) -> tuple[Limit]:
    return (Limit("its input holds integers", lambda a: not a[argument].is_floating_point()),)


_LIMITS = {
    "aten.convolution.default": _floats_only("input"),
    "aten.avg_pool2d.default": _floats_only("self"),
    "aten.avg_pool3d.default": _floats_only("self"),
    DEQUANTISE: (
        Limit(
            "its input has a dynamic size, so it is no weight",
            lambda a: not all(isinstance(size, int) for size in a["input"].shape),
        ),
    ),
    "aten.scaled_dot_product_attention.default": (
        Limit("dropout is random; call model.eval()", lambda a: a["dropout_p"] != 0),
    ),
    "aten.index.Tensor": (
        Limit(
            "a boolean mask gives a shape that depends on data",
            lambda a: bool(_masks(a["indices"])),
        ),
    ),
    "aten.index_put.default": (
        Limit("a boolean mask must stand alone and assign one scalar", _writes_many_through_mask),
    ),
    "aten.as_strided_copy.default": (
        Limit("its input is a view into another tensor's storage", _reads_foreign_storage),
    ),
}

# An ATen name with no overload means `.default`; `name:A,B` lists overloads.
_FAMILIES = {
    "Unary": """
        abs acos acosh asin asinh atan atanh bitwise_not ceil cos cosh erf erfc exp expm1 floor
        isinf isnan log log10 log1p log2 logical_not neg reciprocal round rsqrt sign sin sinh sqrt
        tan trunc""",
    "Activation": """
        clamp:default,Tensor elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu relu
        sigmoid silu softplus tanh""",
    "Binary": """
        add:Tensor,Scalar sub:Tensor,Scalar mul:Tensor,Scalar
        div:Tensor,Scalar,Tensor_mode,Scalar_mode fmod:Tensor,Scalar remainder:Tensor,Scalar
        pow:Tensor_Tensor,Tensor_Scalar,Scalar atan2 copysign:Tensor,Scalar maximum minimum
        bitwise_and:Tensor,Scalar bitwise_or:Tensor,Scalar bitwise_xor:Tensor,Scalar
        logical_and logical_or logical_xor""",
    "Comparison and selection": """
        eq:Tensor,Scalar ne:Tensor,Scalar lt:Tensor,Scalar le:Tensor,Scalar gt:Tensor,Scalar
        ge:Tensor,Scalar where:self masked_fill:Scalar""",
    "View": """
        alias_copy as_strided_copy diagonal_copy expand_copy permute_copy select_copy:int
        slice_copy:Tensor split_copy:Tensor split_with_sizes_copy squeeze_copy:default,dim,dims
        t_copy transpose_copy:int unbind_copy:int unfold_copy unsqueeze_copy view_copy""",
    "Copy": """
        _to_copy cat clone copy flip pixel_shuffle pixel_unshuffle repeat select_scatter
        slice_scatter dim_order_ops._clone_dim_order dim_order_ops._to_dim_order_copy""",
    "Creation": """
        arange:start_step empty:memory_format empty_strided fill:Scalar full full_like
        scalar_tensor dim_order_ops._empty_dim_order""",
    "Padding": """
        constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d
        replication_pad2d replication_pad3d""",
    "Reduction": """
        amax amin any:default,dim,dims argmax argmin cumsum max:default,dim mean:default,dim
        min:default,dim prod:default,dim_int sort sum:dim_IntList topk var:correction,dim""",
    "Normalisation": """
        _log_softmax _native_batch_norm_legit:no_stats _native_batch_norm_legit_no_training
        _softmax native_group_norm native_layer_norm""",
    "Matrix": "addmm bmm convolution linear mm scaled_dot_product_attention",
    "Pooling": """
        _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d
        avg_pool2d avg_pool3d max_pool2d max_pool2d_with_indices max_pool3d_with_indices""",
    "Indexing": """
        _embedding_bag _embedding_bag_forward_only embedding gather index:Tensor index_put
        index_select scatter:src,value scatter_add scatter_reduce:two""",
    "Resampling": "grid_sampler_2d grid_sampler_3d upsample_bilinear2d:vec upsample_nearest2d:vec",
    "Quantisation": "torchao.dequantize_affine",
}


def _table() -> dict[str, OperatorEntry]:
    table = {name: OperatorEntry(name, "Size") for name in ("sym_size.int", *INTEGER)}
    for family, entries in _FAMILIES.items():
        for name in full_names(entries):
            table[name] = OperatorEntry(name, family, _LIMITS.get(name, ()))
    return table


OPERATORS = _table()


def family(name: str) -> str:
    """The family of a table operator; empty for the fused operators that passes introduce."""
    return OPERATORS[name].family if name in OPERATORS else ""
