"""The choices that shape a delegate, and how they travel from partitioner to backend."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields

from serialization.errors import InputError
from serialization.vk.blocks import HEADER_BITS, PLANES
from vulkan_backend.compat.executorch_api import CompileSpec
from vulkan_backend.quantise.blocks import GROUP_STEP
from vulkan_backend.quantise.quantiser import GROUP_SIZE, Planned, Quantiser, RoundedOnce

PRECISIONS = ("fp32", "fp16")
QUANTISATIONS = ("int8", "int4")
TARGETS = ("shim", "stock")
TEXTURE_LIMITS = (2048, 2048, 2048)
"""The width, height and depth of a 3D texture that desktop GPUs and phones all allow."""


@dataclass(frozen=True)
class Options:
    precision: str = "fp32"
    quantize: str | None = None
    group_size: int | None = None
    _: KW_ONLY
    debug_info: bool = True
    target: str = "shim"
    fast_math: bool = False
    texture_limits: Sequence[int] = TEXTURE_LIMITS
    buffer_limit: int | None = None
    """The most elements that one tensor on the GPU may have."""
    plan_memory: bool = True
    cache_precision: str | None = None
    bits: float | None = None
    """A budget for the quantised matrices, in bits a weight. It implies "int4"."""
    exact: bool = field(default=False, compare=False)
    """Forbids rounding activations. Only the metadata says so, so it is in no compile spec."""
    plan: Mapping[str, Planned] = field(default_factory=dict, compare=False, repr=False)
    """What `export()` has decided from the whole model. It is in no compile spec."""
    rounded: RoundedOnce | None = field(default=None, compare=False, repr=False)
    """Where `export()` keeps the matrices that it has quantised. It is in none either."""

    def __post_init__(self) -> None:
        if self.bits is not None and self.quantize is None:
            object.__setattr__(self, "quantize", "int4")
        if self.precision not in PRECISIONS:
            raise InputError(f"precision is {self.precision!r}; use 'fp32' or 'fp16'")
        if self.quantize not in (None, *QUANTISATIONS):
            raise InputError(f"quantize is {self.quantize!r}; use 'int8' or 'int4'")
        if (size := self.group_size) is not None:
            if self.quantize != "int4":
                raise InputError("a group size needs int4 quantisation; int8 has one scale a row")
            if type(size) is not int or size <= 0 or size % GROUP_STEP:
                raise InputError(f"the group size is {size!r}; use a multiple of {GROUP_STEP}")
        if self.target not in TARGETS:
            raise InputError(f"target is {self.target!r}; use 'shim' or 'stock'")
        if self.bits is not None:
            self._check_bits(self.bits)
        if self.fast_math and self.target != "stock":
            raise InputError(
                "fast_math chooses among the C++ runtime's kernels; add target='stock'"
            )
        if self.cache_precision not in (None, *PRECISIONS):
            raise InputError(f"cache_precision is {self.cache_precision!r}; use 'fp32' or 'fp16'")
        if self.target == "stock" and self.cache_precision not in (None, self.precision):
            raise InputError("with target='stock', a cache has the precision of the rest")
        limits = self.texture_limits
        if not (
            isinstance(limits, list | tuple) and len(limits) == 3 and all(map(_is_count, limits))
        ):
            raise InputError(f"texture_limits is {limits!r}; give three positive whole numbers")
        if self.buffer_limit is not None and not _is_count(self.buffer_limit):
            raise InputError(
                f"buffer_limit is {self.buffer_limit!r}; give a positive number of elements"
            )

    def _check_bits(self, bits: float) -> None:
        if self.quantize != "int4":
            raise InputError("bits chooses each matrix's width, and int8 fixes it; give only one")
        if self.target == "stock":
            raise InputError(
                "bits needs block formats, which ExecuTorch's C++ runtime lacks; with "
                "target='stock', use quantize='int4' or 'int8'"
            )
        header = HEADER_BITS / (self.group_size or GROUP_SIZE)
        least, most = min(PLANES) + header, max(PLANES) + header
        if type(bits) not in (int, float) or not least <= bits <= most:
            raise InputError(f"bits is {bits!r}; give a number from {least:g} to {most:g}")

    @property
    def is_guarded(self) -> bool:
        """Whether to spend calls on making up for the C++ runtime's small differences."""
        return not self.fast_math and self.precision == "fp32"

    @property
    def int8_activations(self) -> bool:
        """Whether a GPU may round the inputs of the layers that export quantises."""
        return bool(self.quantize) and self.target != "stock" and not self.exact

    @property
    def quantiser(self) -> Quantiser:
        assert self.quantize
        return Quantiser(
            self.quantize,
            self.group_size or GROUP_SIZE,
            self.target == "stock",
            self.plan,
            self.rounded,
            int8_activations=self.int8_activations,
        )

    @property
    def has_half_cache(self) -> bool:
        """Beside quantised weights, the rounding of keys and values is too small to matter."""
        follows = self.precision == "fp16" or (bool(self.quantize) and self.target != "stock")
        return self.cache_precision == "fp16" if self.cache_precision else follows

    def to_specs(self) -> list[CompileSpec]:
        return [CompileSpec(key, json.dumps(getattr(self, key)).encode()) for key in _SPECS]

    @classmethod
    def from_specs(cls, specs: Iterable[CompileSpec]) -> "Options":
        return cls(**{spec.key: json.loads(spec.value) for spec in specs if spec.key in _SPECS})


_SPECS = [each.name for each in fields(Options) if each.compare]


def _is_count(value: object) -> bool:
    return type(value) is int and value > 0
