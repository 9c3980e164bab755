"""Follows views, and repeats them on the smaller tensors that a mask is made of."""

from collections.abc import Sequence

from vulkan_backend.ir.graph import IrCall, IrTensor
from vulkan_backend.passes.attention.editor import ONE, Editor, size_along, sizes_of, tensor_of

EXPAND, VIEW, SLICE = "aten.expand_copy.default", "aten.view_copy.default", "aten.slice_copy.Tensor"
_UNSQUEEZE = "aten.unsqueeze_copy.default"
_RESHAPES = (VIEW, _UNSQUEEZE, *(f"aten.squeeze_copy.{name}" for name in ("dim", "dims")))
_ENDLESS = 2**31 - 1

Axes = list[int | None]
"""For each axis of a result, the axis of the source that it shows, or None for a new one."""


def source_axes(call: IrCall) -> Axes | None:
    """None unless the call only adds, drops, reorders or broadcasts axes."""
    if call.name not in (*_RESHAPES, EXPAND, "aten.permute_copy.default") and not is_whole(call):
        return None
    before, after = sizes_of(call.args["self"]), sizes_of(call.output)
    if call.name == "aten.permute_copy.default":
        return [axis % len(before) for axis in call.args["dims"]]
    if call.name not in _RESHAPES:
        return [*[None] * (len(after) - len(before)), *range(len(before))]
    if [size for size in before if size != ONE] != [size for size in after if size != ONE]:
        return None
    if call.name == VIEW and not _is_unambiguous(call):
        return None
    kept = (axis for axis, size in enumerate(before) if size != ONE)
    return [None if size == ONE else next(kept) for size in after]


def _is_unambiguous(view: IrCall) -> bool:
    """Two dynamic axes with one bound could trade sizes, unless the view gives both the same."""
    given = {(view.output.shape[axis], view.args["size"][axis]) for axis in view.output.dynamic}
    return len(given) == len(dict(given))


def is_whole(call: IrCall) -> bool:
    """Whether it is a slice that leaves out nothing, as `[:]` does on a dynamic axis."""
    if call.name != SLICE or call.args["start"] or call.args["step"] != 1:
        return False
    return call.args["end"] is None or (type(end := call.args["end"]) is int and end >= _ENDLESS)


def picked_axis(call: IrCall) -> int | None:
    """The one axis along which the call slices, or picks by a vector of indices."""
    if call.name in (SLICE, "aten.index_select.default"):
        rank = len(call.output.shape)
        return call.args["dim"] % rank if rank else None
    if call.name == "aten.index.Tensor":
        given = [(axis, index) for axis, index in enumerate(call.args["indices"]) if index]
        return given[0][0] if len(given) == 1 and len(given[0][1].shape) == 1 else None
    return None


def repeated(editor: Editor, call: IrCall, part: IrTensor) -> IrTensor:
    """`part` broadcasts to the source of `call`. The result broadcasts to the call's result."""
    rank = len(call.args["self"].shape)
    missing = rank - len(part.shape)
    if (axes := source_axes(call)) is not None:
        own = [None if axis is None or axis < missing else axis - missing for axis in axes]
        return rearranged(editor, part, own)
    axis = picked_axis(call)
    assert axis is not None
    if size_along(part, axis - rank) == ONE:
        return part
    part = rearranged(editor, part, [*[None] * missing, *range(len(part.shape))])
    sizes = sizes_of(part)
    sizes[axis] = size_along(call.output, axis)
    name = call.name.removeprefix("aten.")
    return editor.add(name, tensor_of(part.dtype, sizes), **call.args | {"self": part})


def rearranged(editor: Editor, x: IrTensor, axes: Sequence[int | None]) -> IrTensor:
    """The axes that are left out must have size one."""
    sizes, order = sizes_of(x), [axis for axis in axes if axis is not None]
    kept = sorted(order)
    if dropped := [axis for axis in range(len(sizes)) if axis not in kept]:
        result = tensor_of(x.dtype, [sizes[axis] for axis in kept])
        x = editor.add("squeeze_copy.dims", result, self=x, dim=dropped)
    if order != kept:
        result = tensor_of(x.dtype, [sizes[axis] for axis in order])
        x = editor.add("permute_copy.default", result, self=x, dims=[*map(kept.index, order)])
    for at in (at for at, axis in enumerate(axes) if axis is None):
        result = tensor_of(x.dtype, [*sizes_of(x)[:at], ONE, *sizes_of(x)[at:]])
        x = editor.add("unsqueeze_copy.default", result, self=x, dim=at)
    return x


def unchanged(editor: Editor, x: IrTensor) -> IrTensor:
    """`x` before the views that changed nothing, which export keeps where a size is dynamic."""
    while (call := editor.producer(x, EXPAND, SLICE)) and source_axes(call):
        if sizes_of(call.args["self"]) != sizes_of(x):
            break
        x = call.args["self"]
    return x


def without_repeated_heads(
    editor: Editor, key: IrTensor, value: IrTensor
) -> tuple[IrTensor, IrTensor]:
    """Undoes `repeat_interleave` along the heads of both, since the kernels share heads."""
    few_keys, few_values = (_before_repeats(editor, x) for x in (key, value))
    if few_keys and few_values and few_keys.shape[-3] == few_values.shape[-3]:
        return few_keys, few_values
    return key, value


def _before_repeats(editor: Editor, x: IrTensor) -> IrTensor | None:
    view = editor.producer(unchanged(editor, x), VIEW)
    expand = view and editor.producer(view.args["self"], EXPAND)
    added = expand and editor.producer(unchanged(editor, expand.args["self"]), _UNSQUEEZE)
    if not (expand and added) or len(x.shape) < 3 or size_along(added.output, -3) != ONE:
        return None
    source: IrTensor = added.args["self"]
    sizes, wide = sizes_of(source), sizes_of(expand.output)
    if added.args["dim"] % len(added.output.shape) != len(sizes) - 2 or len(sizes) != len(x.shape):
        return None
    (heads, varies), (times, also_varies) = wide[-4:-2]
    is_repeat = sizes == [*wide[:-3], *wide[-2:]] and not (varies or also_varies)
    merged = [*sizes[:-3], (heads * times, False), *sizes[-2:]]
    return source if is_repeat and sizes_of(x) == merged else None
