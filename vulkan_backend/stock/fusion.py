"""With `fast_math`, a convolution clamps its own result."""

import math

from vulkan_backend.ir.graph import IrGraph


def fuse_clamps(graph: IrGraph) -> None:
    producers, users, fused = graph.producers(), graph.users(), set()
    for call in graph.calls:
        if call.name not in ("aten.relu.default", "aten.clamp.default"):
            continue
        x, *limits = call.args.values()
        layer = producers.get(x)
        if layer and layer.name == "aten.convolution.default" and users[x] == [call]:
            low, high = limits or (0.0, None)
            layer.args["low"] = -math.inf if low is None else float(low)
            layer.args["high"] = math.inf if high is None else float(high)
            layer.name, layer.outputs = "et_vk.conv_with_clamp.default", call.outputs
            layer.origins += call.origins
            fused.add(call)
    graph.calls = [call for call in graph.calls if call not in fused]
