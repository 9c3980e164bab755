"""Relates two views of the same elements, such as a launch's result and a reshape of it."""

from runtime_shim.compiler.tensor import Tensor


def same_elements(first: Tensor, second: Tensor) -> bool:
    """Whether two views of one storage cover the same elements, each of them once."""
    if first.offset != second.offset or first.count != second.count:
        return False
    return first is second or _runs(first) == _runs(second)


def carried(tensor: Tensor, source: Tensor, target: Tensor) -> Tensor | None:
    """`tensor` goes element by element with `source`. This is the view of it that goes with
    `target`, which has the same elements as `source`; None if strides cannot express it."""
    if source.shape == target.shape and source.strided_as(target.strides):
        return tensor
    # Each axis of `target` must lie within one stretch over which `tensor` steps evenly too.
    runs = _runs(source, tensor)
    strides = []
    for size, stride in zip(target.shape, target.strides, strict=True):
        for step, length, own in runs if size > 1 else ():
            if 0 < step <= stride < step * length and stride % step == 0:
                if step * length % (stride * size):
                    return None
                strides.append(own * (stride // step))
                break
        else:
            if size > 1:
                return None
            strides.append(0)
    return Tensor(tensor.storage, tensor.dtype, target.shape, tuple(strides), tensor.offset)


def _runs(view: Tensor, other: Tensor | None = None) -> list[tuple[int, int, int]]:
    """The view's axes from the innermost, joined where one continues the last in both tensors.

    Each is its stride in the view, its size, and its stride in the other tensor.
    """
    runs: list[tuple[int, int, int]] = []
    for step, size, own in sorted(
        zip(view.strides, view.shape, (other or view).strides, strict=True)
    ):
        if size == 1:
            continue
        if runs and (last := runs[-1]) and (step, own) == (last[0] * last[1], last[2] * last[1]):
            runs[-1] = last[0], last[1] * size, last[2]
        else:
            runs.append((step, size, own))
    return runs
