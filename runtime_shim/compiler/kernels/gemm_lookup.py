"""Rows of a quantised table, decoded from the panels that a tied product reads; see the shader."""

from runtime_shim.compiler.kernels.matrix import Matrix, panel_words
from runtime_shim.compiler.kernels.splitting import Cut, Operands, split
from runtime_shim.compiler.planner import Planner
from runtime_shim.compiler.tensor import Tensor, iota
from serialization.plan.packing import INT_MAX, PANEL

_BY_ROW = Cut({"row": 0, "b": 0, "scales": 1}, PANEL)
_RESULT_CUTS = (Cut({"result": 0, "index": 0}),)


def look_up(planner: Planner, result: Tensor, table: Matrix, index: Tensor) -> None:
    """result[i] = table[index[i]], with checked indices."""
    whole = {"row": iota(table.data.shape[0]), "b": table.data}
    whole |= {"scales": table.scales} if table.scales else {}
    for part, first, count in planner.parts(table.data, index):
        _look_up(part, result, table, index, _BY_ROW.narrow(whole, first, count))


def _look_up(
    planner: Planner, result: Tensor, table: Matrix, index: Tensor, block: Operands
) -> None:
    data, width = table.data, result.shape[1]
    for part in split(planner, block, [_BY_ROW], INT_MAX):
        weights = dict(part)
        rows = weights.pop("row")
        for piece in split(planner, {"result": result, "index": index}, _RESULT_CUTS):
            own = piece["result"]
            axes = [
                (own.shape[0], (own.strides[0], index.strides[0], 0)),
                (width, (own.strides[1], 0, 1)),
            ]
            planner.launch(
                "gemm_lookup",
                own.count,
                axes,
                {**piece, **weights},
                count=own.count,
                first_row=rows.offset,
                rows=rows.count,
                panel_words=panel_words(data),
                scale_stride=table.scales.strides[1] if table.scales else 0,
                GROUP=table.group,
                BITS=table.bits,
            )
