"""The matrix product behind linear layers, convolutions and attention; see gemm_operands.glsl."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from runtime_shim.compiler.kernels.elementwise import compute, copy_into, copy_of
from runtime_shim.compiler.kernels.gemm_launches import (
    MAX_SIBLINGS,
    OWN_OPERANDS,
    UNBOUNDED,
    Form,
    float32_like,
    launch_split_k,
    launch_whole,
)
from runtime_shim.compiler.kernels.matrix import Matrix, in_memory_as_floats
from runtime_shim.compiler.kernels.splitting import Cut, Operands, split
from runtime_shim.compiler.kernels.variants import ROUNDED_GROUP, Problem, Variant, Winograd
from runtime_shim.compiler.kernels.winograd import launch_winograd
from runtime_shim.compiler.launch import Chain, Launch, ShaderLaunch
from runtime_shim.compiler.planner import Planner
from runtime_shim.compiler.tensor import F16, F32, I32, Shape, Tensor, iota
from runtime_shim.limits import LANES, STORAGE16, Limits
from serialization.plan.packing import PANEL, Encoding

_PLAIN = Form()
_BY_EXPERT = Cut({"b": 0, "scales": 1, "experts": 0})
_ROUTED_CUTS = (
    Cut(dict.fromkeys(("result", "a", "column", "vectors"), 0)),
    _BY_EXPERT,
    Cut({"result": 1, "b": 1, "scales": 2}, PANEL),
)
_BINDINGS = 5  # The activations, three weights and the status word.


@dataclass(kw_only=True, eq=False)
class Matmul(Launch):
    """A matrix product. gemm_operands.glsl names its operands, and gives the formula."""

    form: Form
    group: int
    bits: int = 0
    varies: bool
    variant: Variant
    """All pieces of a split matmul use one variant, so results do not depend on the budget."""
    adds_residual: bool = False
    bounds: tuple[float, float] = UNBOUNDED
    chain: Chain = ()
    siblings: tuple["Matmul", ...] = ()
    """If it makes several matmuls of one input, all of them."""

    @property
    def outputs(self) -> Sequence[str]:
        return "result", "result1", "result2"

    def is_one_pass(self, limits: Limits) -> bool:
        """Whether its sums are sure to be short enough for one dispatch."""
        return self.operands["b"].shape[-1] <= limits.max_loop // 2

    def split(self, planner: Planner) -> None:
        if self.siblings:
            launch_whole(planner, [each.operands for each in self.siblings], self)
            return
        if isinstance(self.variant, Winograd):
            launch_winograd(planner, self)
            return
        operands = self.operands
        cuts = _cuts(self.form, operands["result"].shape, operands["a"].rank, self.variant.tile)
        most = planner.limits.max_work * self.variant.speedup // (2 * operands["b"].shape[-1])
        for piece in split(planner, operands, list(cuts), most):
            if self.variant.split_k > 1 and self.is_one_pass(planner.limits):
                launch_split_k(planner, piece, self)
            else:
                launch_whole(planner, [piece], self)


def _cuts(form: Form, shape: Shape, a_rank: int, tile: int) -> Iterator[Cut]:
    """Along the batch, the rows and the columns of a result of this shape.

    A piece with fewer rows than a tile costs as much as a whole tile, so that cut comes last.
    """
    batch_rank, outer, by_row = form.batch_rank, len(shape) - 1, ("result", "a", "residual")
    for axis in range(batch_rank):
        yield Cut(dict.fromkeys((*by_row, "b", "bias"), axis))
    for axis in range(batch_rank, outer):
        yield Cut(dict.fromkeys(by_row, axis), -(-tile // math.prod(shape[axis + 1 : outer])))
        yield Cut(dict.fromkeys(by_row, axis), is_last_resort=True)
    by_column = {"result": outer, "residual": outer, "b": batch_rank, "bias": batch_rank}
    by_column |= {"scales": 1, "column": 0} | ({"a": a_rank - 1} if form.depthwise else {})
    yield Cut(by_column, PANEL)


def with_stand_ins(operands: Operands) -> Operands:
    """An absent sibling gets the first one's operands, so that one pipeline serves any number."""
    absent = [number for number in range(1, MAX_SIBLINGS) if f"result{number}" not in operands]
    own = [name for name in OWN_OPERANDS if name in operands]
    return {**operands, **{f"{name}{n}": operands[name] for n in absent for name in own}}


def gemm(
    planner: Planner,
    result: Tensor,
    a: Tensor,
    b: Matrix,
    bias: Tensor | None = None,
    form: Form = _PLAIN,
) -> Tensor:
    """Fill `result`, which is [batch..., rows..., columns] with neighbouring columns."""
    outer, batch_rank, columns = result.rank - 1, form.batch_rank, result.shape[-1]
    summed = a.shape[outer : a.rank - form.depthwise]
    if (
        a.shape[:outer] != result.shape[:outer]
        or len(summed) != form.tap_rank + 1
        or b.data.shape[:-1] != (*result.shape[:batch_rank], columns)
        or not b.takes(summed)
    ):
        raise ValueError(f"shapes {a.shape} and {b.data.shape} cannot be multiplied")
    if 0 in summed:
        return copy_into(planner, result, bias or 0)
    limits = planner.limits
    if planner.call.checks_halves and result.dtype == F16 and limits.max_bindings < _BINDINGS:
        # No binding is left for the status word, so a copy narrows and checks the result.
        wide = gemm(planner, float32_like(planner, result), a, b, bias, form)
        return copy_into(planner, result, wide)
    if not result.count:
        return result

    weights = b.data.storage.encoding
    problem = Problem(
        math.prod(result.shape[:batch_rank]),
        math.prod(result.shape[batch_rank:outer]),
        columns,
        math.prod(summed),
        b.kind,
        a.dtype == result.dtype == F16 and weights != F32,
        form.depthwise,
        form.window,
        roundable=_is_roundable(planner, a, b, form),
    )
    variant = problem.choose(limits, problem.tuned_in(planner.profile.tuned))
    if not in_memory_as_floats(a) or (a.strides[-1] != 1 and a.shape[-1] > 1):
        a = _dense(planner, a, input_dtype(a, limits))
    elif variant.feature == LANES and a.storage.encoding != F32:
        a = _dense(planner, a, F32)
    given = {"result": result, "a": a, "b": b.data, "scales": b.scales}
    given["bias"] = bias and bias.expand(b.data.shape[:-1])
    matmul = Matmul(
        operands={name: tensor for name, tensor in given.items() if tensor is not None},
        form=form,
        group=b.group,
        bits=b.bits,
        varies=b.varies,
        variant=variant,
        **planner.origin,
    )
    planner.worklist.matmuls.append((problem, matmul))
    planner.record(matmul)
    return result


def _is_roundable(planner: Planner, a: Tensor, b: Matrix, form: Form) -> bool:
    """Only a linear layer's input is rounded, and no group of it may span two of the weight's."""
    is_allowed = planner.profile.int8_activations or planner.limits.rounding
    return (
        is_allowed
        and b.kind.startswith("packed")
        and form == _PLAIN
        and a.shape[-1] % ROUNDED_GROUP == 0
        and (b.group % ROUNDED_GROUP == 0 or b.group >= a.shape[-1])
    )


def routed_gemm(planner: Planner, result: Tensor, a: Tensor, b: Matrix, routes: Tensor) -> None:
    """result[i] = b[routes[i]] @ a[i], with checked routes. Scales are [groups, b, columns]."""
    (experts, columns, length), limits = b.data.shape, planner.limits
    if not b.takes(a.shape[-1:]):
        raise ValueError(f"shapes {a.shape} and {b.data.shape} cannot be multiplied")
    if not result.count:
        return
    if not in_memory_as_floats(a) or a.strides[-1] != 1:
        a = _dense(planner, a, input_dtype(a, limits))
    problem = Problem(a.shape[0], 1, columns, a.shape[-1], b.kind, False, False, routed=True)
    operands = {"result": result, "a": a, "b": b.data, "column": routes, "experts": iota(experts)}
    operands["vectors"] = iota(routes.count)
    operands |= {"scales": b.scales} if b.scales else {}
    matmul = Matmul(
        operands=operands,
        form=Form(batch_rank=1, routed=True),
        group=b.group,
        bits=b.bits,
        varies=b.varies,
        variant=problem.choose(limits),
        **planner.origin,
    )
    pieces = []
    for part, first, count in planner.parts(b.data, routes, columns):
        own = _BY_EXPERT.narrow(operands, first, count)
        cut = split(planner, own, _ROUTED_CUTS, limits.max_work // (2 * length))
        pieces += [(part, dict(piece)) for piece in cut]
    if any(piece["experts"].offset for _, piece in pieces):
        # A piece counts its experts from zero. Row e has the routes for one that starts at e.
        shifted = compute(planner, "sub", I32, routes, iota(experts).unsqueeze(1))
    for part, piece in pieces:
        vectors = piece.pop("vectors")
        if first := piece.pop("experts").offset:
            piece["column"] = shifted.select(0, first).narrow(0, vectors.offset, vectors.count)
        launch_whole(part, [piece], matmul)


def input_dtype(x: Tensor, limits: Limits) -> Encoding:
    """The dtype for a copy of `x` that a matmul will read."""
    return F16 if x.dtype == F16 and STORAGE16 in limits.features and not limits.lanes else F32


def _dense(planner: Planner, a: Tensor, dtype: Encoding) -> Tensor:
    return planner.once(partial(copy_of, planner, a, dtype), a, dtype)


_COMPARED = (*OWN_OPERANDS, "a", "residual", "column")


def share_pipelines(launches: Sequence[ShaderLaunch]) -> list[ShaderLaunch]:
    """A matmul borrows the pipeline of one that only does more: it skips that one's chain, or
    gives its siblings no work."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for position, launch in enumerate(launches):
        if "SIBLINGS" in launch.constants:
            groups[_common(launch)].append(position)
    shared = list(launches)
    for positions in groups.values():
        chain = next((launches[at].chain for at in positions if launches[at].chain), ())
        siblings = any(launches[at].constants["SIBLINGS"] for at in positions)
        for at in positions if chain or siblings else ():
            launch = launches[at]
            shared[at] = launch.replace(
                chain=launch.chain or chain,
                operands=with_stand_ins(launch.operands) if siblings else launch.operands,
                arguments={**launch.arguments, "skips_chain": int(not launch.chain)},
                constants={**launch.constants, "SIBLINGS": siblings},
            )
    return shared


def _common(launch: ShaderLaunch) -> Hashable:
    constants = {**launch.constants, "SIBLINGS": False}
    encodings = [(t := launch.operands.get(name)) and t.storage.encoding for name in _COMPARED]
    return launch.shader, launch.checks_halves, *constants.items(), *encodings
