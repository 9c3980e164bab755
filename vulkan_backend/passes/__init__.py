"""The IR passes, in the order in which they run. Each changes the graph in place."""

from collections.abc import Callable, Collection
from dataclasses import replace

from vulkan_backend.frontend.half_ranges import Float32Values
from vulkan_backend.ir.graph import IrGraph, IrTensor
from vulkan_backend.options import Options
from vulkan_backend.passes.attention import fuse_attention
from vulkan_backend.passes.batch_norm import fold_batch_norm
from vulkan_backend.passes.cleanup import own_outputs, remove_dead_code, remove_identities
from vulkan_backend.passes.folding import fold_constants
from vulkan_backend.passes.half import caches, lower_bfloat16, narrow_caches, narrow_to_half
from vulkan_backend.passes.linear import (
    expose_quantised_weights,
    matmul_to_linear,
    read_narrow_weights,
)
from vulkan_backend.passes.logarithms import stabilise_logarithms
from vulkan_backend.passes.random_numbers import seed_random_calls
from vulkan_backend.passes.rms_norm import fuse_rms_norm
from vulkan_backend.passes.rotary import fuse_rotary
from vulkan_backend.passes.routing import route_products, routers
from vulkan_backend.quantise.blocks import Quantised
from vulkan_backend.quantise.convolutions import quantise_convolutions
from vulkan_backend.quantise.layers import quantise_weights
from vulkan_backend.quantise.torchao_weights import (
    look_up_codes,
    lower_torchao,
    lower_torchao_convolutions,
)


def run(
    graph: IrGraph,
    options: Options,
    float32: Float32Values,
    skipped: Collection[Callable[[IrGraph], object]] = (),
) -> list[tuple[IrTensor, Quantised]]:
    """Run all the passes but the `skipped`. Returns each quantised weight, and what it became."""
    quantised: dict[IrTensor, Quantised] = {}

    def round_convolutions(graph: IrGraph) -> None:
        if options.quantize and quantise_convolutions not in skipped:
            quantised.update(quantise_convolutions(graph))

    rewrites = (
        remove_identities,
        expose_quantised_weights,
        lower_torchao,
        lower_torchao_convolutions,
        look_up_codes,
        read_narrow_weights,
        route_products,
        fuse_attention,
        fold_constants,
        stabilise_logarithms,
        matmul_to_linear,
        round_convolutions,
        fold_batch_norm,
        fuse_rms_norm,
        fuse_rotary,
        seed_random_calls,
    )
    for rewrite in rewrites:
        if rewrite in skipped:
            continue
        rewrite(graph)
        # Each rewrite counts users to see what is shared, so dead ones must not linger.
        remove_dead_code(graph)
    if options.quantize:
        # A router is small, and its rounding would send tokens to other experts.
        quantised |= quantise_weights(graph, options.quantiser, routers(graph))
    own_outputs(graph)
    if lower_bfloat16 not in skipped:
        lower_bfloat16(graph)
    if options.precision == "fp16":
        wide = {state.name for state in caches(graph) if options.cache_precision == "fp32"}
        narrow_to_half(graph, replace(float32, states=float32.states | wide))
    elif options.has_half_cache:
        narrow_caches(graph)
    return list(quantised.items())
