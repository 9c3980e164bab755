"""The stock target's steps, from a graph that the shared passes have finished with."""

from serialization.stock.calls import GUARDED
from serialization.vk.graph import VkGraph
from vulkan_backend.emit import builder
from vulkan_backend.emit.blob import HashedConstant
from vulkan_backend.ir.graph import IrGraph
from vulkan_backend.options import Options
from vulkan_backend.passes.dead_code import remove_dead_code
from vulkan_backend.stock.fusion import fuse_clamps
from vulkan_backend.stock.legalise import legalise
from vulkan_backend.stock.memory import plan_memory
from vulkan_backend.stock.placement import place


def build_for_stock(graph: IrGraph, options: Options) -> tuple[VkGraph, list[HashedConstant]]:
    """Leaves `graph` holding the calls that were written."""
    legalise(graph, options)
    remove_dead_code(graph)
    if not options.exact:
        fuse_clamps(graph)
    place(graph, options)
    built, blobs = builder.build(graph)
    if options.plan_memory:
        plan_memory(built)
    if options.exact:
        built.values.append(GUARDED)
    return built, blobs
