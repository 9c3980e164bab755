"""Runs rows of different lengths through a file, in batches that fit its bounds."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from runtime_shim import Program
from serialization.errors import FormatError, InputError
from serialization.rounding import round_up
from vkpte.tasks.record import EMBED_METHOD, EMBEDDING, FULL_METHOD, TASK

Row = Mapping[str, np.ndarray]
"""One item's inputs, without the batch axis. The file may take only some of them."""

_LENGTH_STEP = 8
"""Lengths are padded to a multiple of this, since each new shape needs a new plan."""


class Batcher:
    """
    Args:
        main: the input whose first two axes give the batch and the length.
        output: the one output that is wanted.
    """

    def __init__(self, program: Program, main: str, output: str, origin: str) -> None:
        self._program, self._main = program, main
        plain = FULL_METHOD if FULL_METHOD in program.methods else "forward"
        self._method = EMBED_METHOD if output == EMBEDDING else plain
        if (signature := program.methods.get(self._method)) is None:
            raise FormatError(
                f"{origin}: the object {TASK!r} needs the method {self._method!r}, which the file "
                "does not have; export the model again"
            )
        self._inputs = {spec.name: spec for spec in signature.inputs}
        outputs = {spec.name: spec for spec in signature.outputs}
        for name, specs in ((main, self._inputs), (output, outputs)):
            if name not in specs or len(specs[name].shape or ()) < 2:
                raise FormatError(
                    f"{origin}: the object {TASK!r} needs a batch of {name!r}, which the file "
                    "does not have; export the model again"
                )
        self._output, self.output_shape = list(outputs).index(output), outputs[output].shape or ()
        spec = self._inputs[main]
        lows, highs = spec.min_shape or (), spec.shape or ()
        self._least_rows, self._most_rows = lows[0], max(highs[0], 1)
        self.shortest, self.longest = lows[1], highs[1]

    def run(self, rows: Sequence[Row], pad_id: int | None) -> list[np.ndarray]:
        """Each row's output, in order. Without `pad_id`, only equal lengths share a batch."""

        def length(at: int) -> int:
            return len(rows[at][self._main])

        order = sorted(range(len(rows)), key=length)
        results: dict[int, np.ndarray] = {}
        for _, members in itertools.groupby(order, lambda at: pad_id is None and length(at)):
            group = list(members)
            for first in range(0, len(group), self._most_rows):
                batch = group[first : first + self._most_rows]
                outputs = self._run_batch([rows[at] for at in batch], pad_id)
                results.update(zip(batch, outputs, strict=False))
        return [results[at] for at in range(len(rows))]

    def _run_batch(self, rows: list[Row], pad_id: int | None) -> np.ndarray:
        """The last row is the longest. It is repeated if the file needs more rows."""
        rows += rows[-1:] * (self._least_rows - len(rows))
        length = len(rows[-1][self._main])
        if pad_id is not None:
            length = min(max(round_up(length, _LENGTH_STEP), self.shortest), self.longest)
        inputs = {}
        for name in self._inputs.keys() & rows[0].keys():
            example, fill = rows[0][name], pad_id or 0 if name == self._main else 0
            inputs[name] = np.full((len(rows), length, *example.shape[1:]), fill, example.dtype)
            for target, row in zip(inputs[name], rows, strict=True):
                target[: len(row[name])] = row[name]
        output = self._program.run(method=self._method, **inputs)[self._output]
        if not np.isfinite(output).all():
            raise InputError("the model's answer to this input is not finite")
        return output
