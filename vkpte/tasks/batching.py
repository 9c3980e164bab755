"""Runs rows of different sizes through a method, in batches that fit its bounds."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from runtime_shim import Program, ValueSpec
from serialization.errors import FormatError
from serialization.rounding import round_up
from vkpte.tasks.record import TASK

Row = Mapping[str, np.ndarray]
"""One item's inputs or outputs, without the batch axis. The file may take only some inputs."""

_LENGTH_STEP = 8
"""Lengths are padded to a multiple of this, since each new shape needs a new plan."""


class Batcher:
    """
    Args:
        main: the input whose first two axes give the batch and the length.
        outputs: those that are wanted, or None for all.
    """

    def __init__(
        self, program: Program, method: str, main: str, outputs: Sequence[str] | None, origin: str
    ) -> None:
        self._program, self._method, self._main, self._origin = program, method, main, origin
        if (signature := program.methods.get(method)) is None:
            raise self._lacks(f"the method {method!r}")
        self._inputs = {spec.name: spec for spec in signature.inputs}
        self._outputs = {spec.name: spec for spec in signature.outputs}
        self._wanted = list(self._outputs) if outputs is None else outputs
        for name in outputs or ():
            self.output(name)
        spec = self.input(main)
        self._least_rows, self._most_rows = (spec.min_shape or ())[0], max((spec.shape or ())[0], 1)

    def input(self, name: str) -> ValueSpec:
        return self._batch_of(name, self._inputs)

    def output(self, name: str) -> ValueSpec:
        return self._batch_of(name, self._outputs)

    def lengths(self, name: str) -> tuple[int, int]:
        """The least and the most that an input may have on its second axis."""
        spec = self.input(name)
        return (spec.min_shape or ())[1], (spec.shape or ())[1]

    def run(self, rows: Sequence[Row], pad_id: int | None) -> list[Row]:
        """Each row's outputs, in order. Without `pad_id`, only equal shapes share a batch."""

        def shape(at: int) -> tuple[int, ...]:
            return rows[at][self._main].shape

        order = sorted(range(len(rows)), key=shape)
        results: dict[int, Row] = {}
        for _, members in itertools.groupby(order, lambda at: pad_id is None and shape(at)):
            group = list(members)
            for first in range(0, len(group), self._most_rows):
                batch = group[first : first + self._most_rows]
                outputs = self._run_batch([rows[at] for at in batch], pad_id)
                results.update(zip(batch, outputs, strict=False))
        return [results[at] for at in range(len(rows))]

    def _run_batch(self, rows: list[Row], pad_id: int | None) -> list[Row]:
        """The last row is the longest. It is repeated if the file needs more rows."""
        rows += rows[-1:] * (self._least_rows - len(rows))
        inputs = {}
        for name in self._inputs.keys() & rows[0].keys():
            columns = [row[name] for row in rows]
            if pad_id is not None:
                shortest, longest = self.lengths(self._main)
                length = min(max(round_up(len(columns[-1]), _LENGTH_STEP), shortest), longest)
                fill = pad_id if name == self._main else 0
                columns = [np.pad(c, (0, length - len(c)), constant_values=fill) for c in columns]
            inputs[name] = np.stack(columns)
        results = self._program.run(method=self._method, **inputs)
        named = dict(zip(self._outputs, results, strict=True))

        def own(array: np.ndarray, at: int) -> np.ndarray:
            return array[at] if np.shape(array)[:1] == (len(rows),) else array

        return [{name: own(named[name], at) for name in self._wanted} for at in range(len(rows))]

    def _batch_of(self, name: str, specs: Mapping[str, ValueSpec]) -> ValueSpec:
        if name not in specs or len(specs[name].shape or ()) < 2:
            raise self._lacks(f"a batch of {name!r}")
        return specs[name]

    def _lacks(self, what: str) -> FormatError:
        return FormatError(
            f"{self._origin}: the object {TASK!r} needs {what}, which the file does not have; "
            "export the model again"
        )
