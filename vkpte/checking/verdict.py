"""What the check of a file found."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Verdict:
    """A gap is the error's root mean square over the model's, in the output where it is largest."""

    checked: bool = False
    reason: str | None = None
    """Why the file was not checked."""
    device: str | None = None
    inputs: str | None = None
    gap: float | None = None
    """The gap to the original model."""
    tolerance: float | None = None
    gap_after_rounding: float | None = None
    """The gap to the model with the file's quantised weights. If it is set, it decides."""
    sizes: tuple[str, ...] = ()
    """The smallest and largest shapes of the first input that were checked beside the sample's."""

    def __str__(self) -> str:
        if not self.checked:
            return f"not checked: {self.reason}"
        gap = f"a gap of {self.gap:.1e} to the model"
        if self.gap_after_rounding is not None:
            gap += f", and {self.gap_after_rounding:.1e} once its weights are rounded alike"
        resized = f", also resized to {', '.join(self.sizes)}" if self.sizes else ""
        inputs = f"{self.inputs}{resized}"
        return f"checked: {gap} (limit {self.tolerance:g}), with {inputs}, on {self.device}"
