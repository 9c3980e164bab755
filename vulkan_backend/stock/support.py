"""What C++ gets right. The stock target rewrites a call on trial, and the default renames it."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node

from serialization.operator_table import family
from serialization.stock.calls import judge, operands
from serialization.vk.graph import VkGraph
from serialization.vk.operator_names import PREFIX
from vulkan_backend.compat import sizes
from vulkan_backend.fx import nodes
from vulkan_backend.fx.reader import declare, evaluator
from vulkan_backend.ir.constant import Constant
from vulkan_backend.ir.graph import IrCall, IrTensor
from vulkan_backend.options import Options
from vulkan_backend.quantise.pt2e import dequantises
from vulkan_backend.stock.legalise import narrowed, rewrite
from vulkan_backend.stock.storage import unholdable
from vulkan_backend.stock.writing.writer import Refused, Writer


def refusal(node: Node, options: Options, constants: Collection[Node] = ()) -> str | None:
    """Why C++ cannot run a call that our runtime can. `constants` are the nodes known at export."""
    try:
        _try(node, options, constants)
    except Refused as reason:
        return f"for the stock runtime, {reason}"
    return None


def refusals(
    graph: Graph, options: Options, weights: Collection[Node], refused: Collection[Node]
) -> tuple[dict[Node, str], set[Node]]:
    """The refusals beyond `refused`, and the calls that are taken only because they fold."""
    calls = [n for n in graph.nodes if n.op == "call_function" and n not in refused]
    on_host = set(refused)
    while True:
        constants = set(weights)
        for node in calls:
            folds = nodes.is_getitem(node) or evaluator(
                nodes.operator_name(node), nodes.overload(node)
            )
            if folds and node not in on_host and constants.issuperset(node.all_input_nodes):
                constants.add(node)
        found: dict[Node, str] = {}
        folded: set[Node] = set()
        for node in reversed(calls):
            if nodes.is_getitem(node) or not (reason := refusal(node, options, constants)):
                continue
            readers = [
                r for user in node.users for r in (user.users if nodes.is_getitem(user) else [user])
            ]
            stays = all(r.op != "output" and r not in found and r not in refused for r in readers)
            if node in constants and (stays or can_hold(node, options)):
                folded.add(node)
            else:
                found[node] = reason
        if constants.isdisjoint(found):
            return found, folded
        on_host.update(found)


def can_hold(node: Node, options: Options) -> bool:
    values = nodes.leaves(declare(nodes.example(node), ""))
    return not any(unholdable(value, options) for value in values if isinstance(value, IrTensor))


def _try(node: Node, options: Options, constants: Collection[Node]) -> None:
    name = nodes.operator_name(node)
    if not can_resize(node):
        raise Refused("its result's size is clamped, or is not largest when the inputs are")
    examples = [nodes.example(source) for source in node.all_input_nodes]
    if family(name) != "Size" and not all(_is_plain(size, name) for size in examples):
        raise Refused("a size that it is given does not simply grow with the inputs")
    values = {source: declare(nodes.example(source), "") for source in node.all_input_nodes}
    for source, value in values.items():
        if source in constants:
            value.constant = Constant(torch.empty)  # A rule never reads a constant's elements.

    def operand(arg: Any) -> Any:
        return [operand(item) for item in arg] if isinstance(arg, list) else values.get(arg, arg)

    result = declare(nodes.example(node), "")
    outputs = result if isinstance(result, list) else [result]
    args = {key: operand(arg) for key, arg in nodes.arguments(node).items()}
    used = outputs
    if outputs is result:
        used = [outputs[user.args[1]] for user in node.users if nodes.is_getitem(user)]
    # Whatever works when sizes may change also works when they may not.
    writer = Writer(options, resized=True)
    quantised = any(dequantises(nodes.operator_name(source)) for source in values)
    writer.checks_weights = not (options.quantize or quantised)
    held = {value: narrowed(writer, value) for value in values.values()}
    rewrite(writer, IrCall(name, args, outputs, (), outputs is result), held.__getitem__, used)


def _is_plain(size: Any, name: str) -> bool:
    """Whether a size argument keeps its sign, and is furthest from zero at the largest inputs."""
    if not isinstance(size, torch.SymInt):
        return True
    if "slice" in name or "select" in name:
        size = -size if sizes.at_largest(size) < 0 else size
    return sizes.follows_inputs(size) and sizes.bounds(size)[0] >= 0


def prefix_own_forms(built: VkGraph, chain: Sequence[IrCall], sources: Iterable[Node]) -> None:
    """The default target: a call keeps its stock name only if the C++ runtime would get it right.

    Prefix the calls that C++ would get wrong, so that it refuses the file at load.

    `sources` are the partition's FX calls.
    """
    resizable = all(map(can_resize, sources))
    for position, (written, call) in enumerate(zip(built.chain, chain, strict=True)):
        if call.name.startswith(PREFIX):
            continue
        values = [*call.inputs(), *call.outputs]
        resized = any(not isinstance(value, IrTensor) or value.dynamic for value in values)
        # The file declares bfloat16 tensors as float32, so `judge` cannot tell them apart.
        wide = any(
            isinstance(value, IrTensor) and value.dtype == torch.bfloat16 for value in values
        )
        if (
            wide
            or (resized and not resizable)
            or judge(call.name, operands(built, written), resized)
        ):
            built.chain[position] = replace(written, name=PREFIX + call.name)


def can_resize(node: Node) -> bool:
    """Whether C++ gets the result's sizes right. It assumes the bounds until an input differs."""
    tensors = (v for v in nodes.leaves(nodes.example(node)) if isinstance(v, torch.Tensor))
    return all(sizes.follows_inputs(size) for tensor in tensors for size in tensor.shape)
