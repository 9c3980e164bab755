"""What a comparison finds."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

from runtime_shim.debugging.calls import CallTable
from vkpte.debugging.metrics import Error


@dataclass
class Row:
    """One operator, or one of the method's outputs."""

    operator: str
    module: str | None
    """As in `named_modules()`, where the root is "". None if the file does not say."""
    source: str = ""
    delegate: int | None = None
    call: int | None = None
    handles: list[int] = field(default_factory=list)
    precision: str = "fp32"
    shape: tuple[int, ...] = ()
    accumulated: Error | None = None
    """The error including that of everything before it."""
    own: Error | None = None
    """The error with the same inputs on both sides. None if neither side can take the other's."""
    reason: str = ""
    """Why it counts as diverging, if it does."""

    @property
    def diverges(self) -> bool:
        return bool(self.reason)


@dataclass
class Comparison:
    reference: str
    subject: str
    device: str
    table: CallTable
    operators: list[Row]
    """In the order of the file."""
    outputs: list[Row]
    notes: list[str] = field(default_factory=list)

    @property
    def first_divergence(self) -> Row | None:
        return next((row for row in (*self.operators, *self.outputs) if row.diverges), None)

    @property
    def quantisation_losses(self) -> list[Row]:
        """The quantised layers, from the one that loses most."""
        rows = [row for row in self.operators if row.precision.startswith("int")]
        scored = [(error.snr_db, at) for at, row in enumerate(rows) if (error := row.own)]
        return [rows[at] for _, at in sorted(scored)]

    def to_json(self) -> dict[str, Any]:
        first = self.first_divergence
        return {
            "reference": self.reference,
            "subject": self.subject,
            "method": self.table.method,
            "device": self.device,
            "first_divergence": _plain(first) if first else None,
            "notes": self.notes,
            "outputs": list(map(_plain, self.outputs)),
            "operators": list(map(_plain, self.operators)),
            "quantisation_losses": list(map(_plain, self.quantisation_losses)),
        }


def _plain(row: Row) -> dict[str, Any]:
    """JSON has no infinity, so the SNR of equal values, or of a zero reference, is null."""
    content: dict[str, Any] = dataclasses.asdict(row) | {"diverges": row.diverges}
    for error in filter(None, (content["accumulated"], content["own"])):
        error |= {name: None for name, value in error.items() if not math.isfinite(value)}
    return content
