"""Fuses an elementwise launch with the launch that makes one of its operands."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from runtime_shim.compiler.encoder import MAX_AXES
from runtime_shim.compiler.fusion import epilogues
from runtime_shim.compiler.fusion.launch_list import FusedCopy, LaunchList
from runtime_shim.compiler.kernels.elementwise import Map
from runtime_shim.compiler.kernels.gemm import Matmul
from runtime_shim.compiler.kernels.rows import Rows
from runtime_shim.compiler.launch import (
    INPUTS,
    Chain,
    Earlier,
    Launch,
    LinkInput,
    ShaderLaunch,
    with_sources,
)
from runtime_shim.compiler.shaders import manifest
from runtime_shim.compiler.tensor import F16, SplatOrIota, Tensor, carried, same_elements


class _Edge(NamedTuple):
    """A result that only one elementwise launch reads."""

    position: int
    producer: Launch
    consumer: Map
    view: Tensor
    """The result as the consumer sees it."""

    @property
    def result(self) -> Tensor:
        return self.producer.operands["result"]

    @property
    def must_round(self) -> bool:
        """Whether it is a float16 of the model's own, and not just our way to store a float32."""
        return self.result.storage.encoding == F16 and not self.producer.checks_halves

    @property
    def is_copy(self) -> bool:
        """Whether the producer's own store could stand in for the consumer."""
        (link, *rest), target = self.consumer.chain, self.consumer.operands["result"].storage
        if rest or link.op != "copy":
            return False
        source = self.result.storage.encoding
        floats = source.is_float and target.encoding.is_float
        return source == target.encoding or (floats and not self.must_round)


def chain_maps(launches: LaunchList) -> None:
    """From the last backwards, so that a value which several links read ends up with one reader."""
    for position, _ in launches.of_kind(Map, backwards=True):
        while any(
            _fuse(launches, position, e)
            for e in _edges(launches, position)
            if isinstance(e.producer, Map)
        ):
            pass


def fuse_into_producers(launches: LaunchList, with_chains: bool) -> None:
    for position, consumer in launches.of_kind(Map):
        if not with_chains and consumer.chain[0].op not in ("copy", *epilogues.WITHOUT_CHAIN):
            continue
        for edge in _edges(launches, position):
            if isinstance(edge.producer, Map) and not edge.is_copy:
                continue
            if _fuse(launches, position, edge, with_chains):
                break


def _edges(launches: LaunchList, position: int) -> Iterator[_Edge]:
    """The latest producer first."""
    consumer = launches[position]
    assert isinstance(consumer, Map)
    _, *inputs = consumer.operands.values()
    storages = [tensor.storage for tensor in inputs]
    found = [
        (at, view)
        for view in inputs
        if (at := launches.private_producer(view.storage, position)) is not None
        and storages.count(view.storage) == 1
    ]
    for at, view in sorted(found, key=lambda pair: -pair[0]):
        result = launches[at].operands.get("result")
        if result and result.storage is view.storage and same_elements(result, view):
            yield _Edge(at, launches[at], consumer, view)


def _fuse(launches: LaunchList, position: int, edge: _Edge, with_chains: bool = True) -> bool:
    producer, consumer = edge.producer, edge.consumer
    fields: dict[str, Any] = {"calls": producer.calls, "checks_halves": consumer.checks_halves}
    if not edge.is_copy:
        fields["calls"] = tuple(sorted({*producer.calls, *consumer.calls}))
    elif edge.result.storage.encoding == F16:
        fields["checks_halves"] = producer.checks_halves or consumer.checks_halves
    fused: Launch | None
    if isinstance(producer, Map):
        fused = _longer_map(launches, edge, producer, fields)
    else:
        fused = _with_epilogue(launches, edge, with_chains, fields)
    if fused is None:
        return False
    launches.replace(edge.position, None)
    launches.replace(position, fused)
    if edge.is_copy:
        launches.fused_copies[edge.view.storage] = FusedCopy(edge.view, consumer.operands["result"])
    return True


def _longer_map(
    launches: LaunchList, edge: _Edge, producer: Map, fields: dict[str, Any]
) -> Map | None:
    first, result = producer.chain, edge.consumer.operands["result"]
    if edge.must_round and not edge.is_copy:
        first = (*first[:-1], first[-1]._replace(encoding=F16))
    second = _following(edge, len(first))
    if len(first) + len(second) > manifest()["chain"].links:
        return None
    # Either side's shape will do, if the other side's operands can be viewed in it.
    if (moved := _carried(first, edge.result, edge.view)) is not None:
        first = moved
    elif (moved := _carried(second, edge.view, edge.result)) is not None:
        second, target = moved, carried(result, edge.view, edge.result)
        if target is None:
            return None
        result = target
    else:
        return None
    fused = Map.of(result, first + second, **fields)
    if len(fused.operands) > 1 + INPUTS or 2 * result.rank > MAX_AXES:
        return None
    # Activations that share a binding must lie close together, so a chain makes none share.
    bindings = sum(not isinstance(t.storage, SplatOrIota) for t in fused.operands.values())
    checks = fused.checks_halves or any(link.can_fail for link in fused.chain)
    return fused if bindings + checks <= launches.planner.limits.max_bindings else None


def _with_epilogue(
    launches: LaunchList, edge: _Edge, with_chains: bool, fields: dict[str, Any]
) -> Launch | None:
    producer, consumer, planner = edge.producer, edge.consumer, launches.planner
    target, *inputs = consumer.operands.values()
    if not isinstance(producer, Matmul | Rows) and not edge.is_copy:
        return None
    if any(tensor.storage is target.storage for tensor in inputs):
        return None
    # An epilogue starts from the unrounded value, which only another float16 may hide.
    if not edge.is_copy and edge.must_round and target.storage.encoding != F16:
        return None
    earlier = len(producer.chain) if isinstance(producer, Matmul | Rows) else 0
    result = carried(target, edge.view, edge.result)
    chain = _carried(_following(edge, earlier), edge.view, edge.result)
    if result is None or chain is None:
        return None
    fused: Launch | None = None
    if isinstance(producer, Matmul):
        fused = epilogues.after_matmul(planner, producer, result, chain, with_chains, fields)
    elif isinstance(producer, Rows) and (with_chains or not chain):
        fused = epilogues.after_rows(planner, producer, result, chain, fields)
    elif isinstance(producer, ShaderLaunch):
        fused = epilogues.after_shader(planner, producer, result, fields)
    if fused is None:
        return None
    checks = fused.checks_halves or (isinstance(fused, ShaderLaunch) and fused.can_fail)
    return fused if launches.fits_bindings(fused, checks) else None


def _following(edge: _Edge, links: int) -> Chain:
    """The consumer's chain, renumbered to follow that many links."""
    if edge.is_copy:
        return ()

    def renumbered(source: LinkInput) -> LinkInput:
        if isinstance(source, Earlier):
            return Earlier(source.link + links)
        return Earlier(links - 1) if source == edge.view else source

    return with_sources(edge.consumer.chain, renumbered)


def _carried(chain: Chain, source: Tensor, target: Tensor) -> Chain | None:
    if not any(isinstance(s, Tensor) for link in chain for s in link.sources):
        return chain
    views = {
        tensor: carried(tensor, source, target)
        for link in chain
        for tensor in link.sources
        if isinstance(tensor, Tensor)
    }
    if None in views.values():
        return None
    return with_sources(chain, lambda s: views[s] or s if isinstance(s, Tensor) else s)
