"""The operator table: which operators export delegates, and all that it knows about each.

Arguments are encoded from an operator's schema, so adding an operator is adding its name to the
row with its traits. The table is in this package because `vkpte compare` reads it without torch.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import Flag, auto
from typing import Any

from serialization.size_arithmetic import INTEGER
from serialization.vk.operator_names import full_names

Arguments = Mapping[str, Any]
DEQUANTISE = "torchao.dequantize_affine.default"


class Trait(Flag):
    NONE = 0
    WHOLE = auto()
    """Core ATen would decompose it into slower or less exact pieces, so export keeps it whole."""
    CAST = auto()
    """It converts its input to another dtype, and does nothing else."""

    # These decide what precision="fp16" leaves in float32.
    OVERFLOWS = auto()
    """Its result may be outside float16's range even if its inputs are inside."""
    BOUNDED = auto()
    """Its result is inside float16's range, whatever its inputs are."""
    MAGNIFIES = auto()
    """It magnifies the rounding error of its inputs, because it has a pole, a period or steps."""
    AVERAGES = auto()
    """Its result is precise enough even if its large inputs have been rounded to float16."""
    UPDATES = auto()
    """Its result is its first argument with a part replaced, so the runtime may write in place."""

    # These decide which differences from PyTorch count as errors.
    SUMS = auto()
    """It adds many terms that may cancel, so its error follows its input and not its result."""
    TIES = auto()
    """It returns indices, which differ between two right answers if some values are equal."""


@dataclass(frozen=True)
class Limit:
    """A form that stays on the CPU. `applies` sees fake tensors and literals by schema name."""

    reason: str
    applies: Callable[[Arguments], bool]


@dataclass(frozen=True)
class OperatorEntry:
    name: str
    family: str
    traits: Trait = Trait.NONE
    limits: tuple[Limit, ...] = ()


def _masks(indices: Iterable[Any]) -> list[Any]:
    """The indices that are bool or uint8. All others have at least 32 bits."""
    return [index for index in indices if index is not None and index.element_size() == 1]


def _writes_many_through_mask(args: Arguments) -> bool:
    if not _masks(args["indices"]):
        return False
    return len(args["indices"]) != 1 or args["accumulate"] or args["values"].dim() != 0


def _reads_foreign_storage(args: Arguments) -> bool:
    tensor = args["self"]
    return not tensor.is_contiguous() or bool(tensor.storage_offset() != 0)


def _floats_only(argument: str) -> Limit:
    return Limit("its input holds integers", lambda a: not a[argument].is_floating_point())


def _has_range(dtype: str, *implied: str) -> Limit:
    """A file holds no dtypes as arguments, so the runtime knows only the `implied` ranges."""
    return Limit(
        f"codes that are not {' or '.join(implied)} need a quant_min and a quant_max",
        lambda a: (
            None in (a["quant_min"], a["quant_max"])
            and str(a[dtype]).removeprefix("torch.") not in implied
        ),
    )


_PLAIN_MAPPING = Limit(
    "its mapping is neither SYMMETRIC nor ASYMMETRIC",
    lambda a: a["mapping_type"] not in ("SYMMETRIC", "ASYMMETRIC"),
)
_SIGNED_CODES = Limit("its codes are unsigned", lambda a: not a["dtype"].is_signed)
_NO_DROPOUT = Limit("dropout is random; call model.eval()", lambda a: a["dropout_p"] != 0)
_NO_MASK = Limit(
    "a boolean mask gives a shape that depends on data", lambda a: bool(_masks(a["indices"]))
)
_LONE_MASK = Limit(
    "a boolean mask must stand alone and assign one scalar", _writes_many_through_mask
)
_OWN_STORAGE = Limit("its input is a view into another tensor's storage", _reads_foreign_storage)

# Each row gives names, then their traits and limits. A bare name means `aten.NAME.default`, and
# `name:A,B` lists overloads.
_FAMILIES: dict[str, list[tuple[Any, ...]]] = {
    "Unary": [
        ("abs acos acosh asin asinh atan atanh erfc log1p neg",),
        ("bitwise_not isinf isnan logical_not",),
        ("cosh exp expm1 sinh", Trait.OVERFLOWS),
        ("ceil floor log log10 log2 round rsqrt sign sqrt tan trunc", Trait.MAGNIFIES),
        ("reciprocal", Trait.OVERFLOWS, Trait.MAGNIFIES),
        ("cos sin", Trait.BOUNDED, Trait.MAGNIFIES),
        ("erf", Trait.BOUNDED),
    ],
    "Activation": [
        ("clamp:default,Tensor elu gelu hardtanh leaky_relu relu",),
        ("hardshrink hardswish silu softplus", Trait.WHOLE),
        ("hardsigmoid", Trait.WHOLE, Trait.BOUNDED),
        ("sigmoid tanh", Trait.BOUNDED),
    ],
    "Binary": [
        ("add:Tensor,Scalar sub:Tensor,Scalar mul:Tensor,Scalar",),
        ("div:Tensor,Scalar,Tensor_mode,Scalar_mode copysign:Tensor,Scalar maximum minimum",),
        ("bitwise_and:Tensor,Scalar bitwise_or:Tensor,Scalar bitwise_xor:Tensor,Scalar",),
        ("logical_and logical_or logical_xor",),
        ("atan2 fmod:Tensor,Scalar remainder:Tensor,Scalar", Trait.MAGNIFIES),
        ("pow:Tensor_Tensor,Tensor_Scalar,Scalar", Trait.OVERFLOWS),
    ],
    "Comparison and selection": [
        ("eq:Tensor,Scalar lt:Tensor,Scalar gt:Tensor,Scalar", Trait.MAGNIFIES),
        ("ne:Tensor,Scalar le:Tensor,Scalar ge:Tensor,Scalar", Trait.MAGNIFIES),
        ("where:self",),
        ("masked_fill:Scalar", Trait.WHOLE),
    ],
    "View": [
        ("alias_copy diagonal_copy expand_copy permute_copy select_copy:int slice_copy:Tensor",),
        ("split_copy:Tensor split_with_sizes_copy squeeze_copy:default,dim,dims t_copy",),
        ("transpose_copy:int unbind_copy:int unsqueeze_copy view_copy",),
        ("unfold_copy", Trait.WHOLE),
        ("as_strided_copy", _OWN_STORAGE),
    ],
    "Copy": [
        ("cat copy flip repeat dim_order_ops._clone_dim_order",),
        ("_to_copy dim_order_ops._to_dim_order_copy", Trait.CAST),
        ("clone select_scatter slice_scatter", Trait.UPDATES),
        ("pixel_shuffle pixel_unshuffle", Trait.WHOLE),
    ],
    "Creation": [
        ("empty:memory_format empty_strided dim_order_ops._empty_dim_order",),
        ("fill:Scalar full full_like scalar_tensor",),
        ("arange:start_step", Trait.OVERFLOWS),
    ],
    "Random": [("rand randn",)],
    "Padding": [
        ("constant_pad_nd",),
        ("reflection_pad1d reflection_pad2d reflection_pad3d", Trait.WHOLE),
        ("replication_pad1d replication_pad2d replication_pad3d", Trait.WHOLE),
    ],
    "Reduction": [
        ("amax amin any:default,dim,dims argmax argmin max:default,dim min:default,dim",),
        ("mean:default,dim", Trait.SUMS),
        ("cumsum sum:dim_IntList var:correction,dim", Trait.SUMS, Trait.OVERFLOWS),
        ("cumprod prod:default,dim_int", Trait.OVERFLOWS),
        ("sort topk", Trait.TIES),
    ],
    "Normalisation": [
        ("_softmax native_group_norm native_layer_norm", Trait.AVERAGES, Trait.BOUNDED),
        ("_native_batch_norm_legit:no_stats", Trait.AVERAGES, Trait.BOUNDED),
        ("_native_batch_norm_legit_no_training", Trait.AVERAGES, Trait.BOUNDED),
        ("_log_softmax", Trait.AVERAGES),
    ],
    "Matrix": [
        ("addmm mm", Trait.AVERAGES, Trait.SUMS),
        ("bmm", Trait.AVERAGES, Trait.SUMS, Trait.OVERFLOWS),
        ("linear", Trait.AVERAGES, Trait.SUMS, Trait.WHOLE),
        ("convolution", Trait.AVERAGES, Trait.SUMS, _floats_only("input")),
        ("scaled_dot_product_attention", Trait.AVERAGES, Trait.BOUNDED, Trait.WHOLE, _NO_DROPOUT),
    ],
    "Pooling": [
        ("_adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d",),
        ("max_pool2d_with_indices max_pool3d_with_indices",),
        ("max_pool2d", Trait.WHOLE),
        ("avg_pool2d avg_pool3d", _floats_only("self")),
    ],
    "Indexing": [
        ("gather index_select scatter_add scatter_reduce:two",),
        ("embedding _embedding_bag _embedding_bag_forward_only", Trait.AVERAGES),
        ("scatter:src,value", Trait.UPDATES),
        ("index:Tensor", _NO_MASK),
        ("index_put", Trait.UPDATES, _LONE_MASK),
    ],
    "Check": [("vkpte.check",)],
    "Recurrence": [("vkpte.recurrent", Trait.AVERAGES, Trait.SUMS)],
    "Fourier": [("vkpte.fft", Trait.SUMS, Trait.OVERFLOWS)],
    "Linear system": [("vkpte.solve vkpte.cholesky", Trait.SUMS, Trait.OVERFLOWS, Trait.MAGNIFIES)],
    "Resampling": [
        ("torchvision.roi_align", Trait.MAGNIFIES, _floats_only("input")),
        ("grid_sampler_3d",),
        ("grid_sampler_2d upsample_bilinear2d:vec upsample_nearest2d:vec", Trait.WHOLE),
    ],
    "Quantisation": [
        ("quantized_decomposed.quantize_per_tensor:default,tensor", Trait.MAGNIFIES),
        ("quantized_decomposed.quantize_per_channel", Trait.MAGNIFIES),
        ("quantized_decomposed.quantize_per_token", Trait.MAGNIFIES),
        ("quantized_decomposed.dequantize_per_tensor:default,tensor",),
        ("quantized_decomposed.dequantize_per_channel",),
        ("quantized_decomposed.dequantize_per_channel_group",),
        ("quantized_decomposed.dequantize_per_token",),
        ("quantized_decomposed.choose_qparams:tensor", Trait.MAGNIFIES),
        ("quantized_decomposed.choose_qparams_symmetric:tensor", Trait.MAGNIFIES, _SIGNED_CODES),
        ("quantized_decomposed.choose_qparams_per_token_asymmetric", Trait.MAGNIFIES),
        ("torchao.quantize_affine", Trait.MAGNIFIES, _has_range("output_dtype", "int8", "uint8")),
        ("torchao.dequantize_affine",),
        (
            "torchao.choose_qparams_affine",
            Trait.MAGNIFIES,
            _PLAIN_MAPPING,
            _has_range("target_dtype", "int8"),
        ),
    ],
}

# Export is never asked to delegate these. Its passes write them, or ExecuTorch's exporter does, or
# a model has them before it is decomposed.
_OTHERS: list[tuple[Any, ...]] = [
    ("et_vk.rms_norm vkpte.attention", Trait.BOUNDED),
    (
        "_weight_int8pack_mm vkpte.linear_quantized et_vk.linear_q4gsw et_vk.linear_qcs4w",
        Trait.SUMS,
    ),
    ("et_vk.linear_q8csw et_vk.linear_q8ta_q8csw et_vk.linear_dq8ca_q4gsw", Trait.SUMS),
    ("vkpte.convolution_quantized", Trait.SUMS),
    ("et_vk.conv2d_gemm addbmm baddbmm einsum nansum vkpte.routed_linear", Trait.SUMS),
    ("vkpte.linear_blocks vkpte.routed_linear_blocks", Trait.SUMS),
]


def _entries(family: str, rows: Iterable[tuple[Any, ...]]) -> list[OperatorEntry]:
    entries = []
    for names, *facts in rows:
        traits = Trait.NONE
        for fact in facts:
            traits |= fact if isinstance(fact, Trait) else Trait.NONE
        limits = tuple(fact for fact in facts if isinstance(fact, Limit))
        entries += [OperatorEntry(name, family, traits, limits) for name in full_names(names)]
    return entries


def base_name(name: str) -> str:
    """The name without its namespace and overload: "add" for "aten.add.Tensor"."""
    parts = name.split(".")
    return parts[-2] if len(parts) > 2 else ""


ENTRIES = [OperatorEntry(name, "Size") for name in ("sym_size.int", *INTEGER)]
ENTRIES += [entry for family, rows in _FAMILIES.items() for entry in _entries(family, rows)]
OPERATORS = {entry.name: entry for entry in ENTRIES}

_TRAITS: dict[str, Trait] = defaultdict(lambda: Trait.NONE)
for _entry in (*ENTRIES, *_entries("", _OTHERS)):
    _TRAITS[base_name(_entry.name)] |= _entry.traits


def family(name: str) -> str:
    """The family of a table operator; empty for the fused operators that passes introduce."""
    return OPERATORS[name].family if name in OPERATORS else ""


def has_trait(name: str, trait: Trait) -> bool:
    """Whether any overload of the named operator has the trait."""
    return trait in _TRAITS.get(base_name(name), Trait.NONE)
