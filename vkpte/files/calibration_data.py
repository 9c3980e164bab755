"""Reads the file of `--calibration-data`, and cuts a text into windows of tokens."""

import contextlib
from pathlib import Path
from typing import Any

import numpy as np

from serialization import ByteRange, InputError
from vkpte.files.arrays import read_inputs

LENGTH = 256
WINDOWS = 33
"""One is left out, to measure the cost on."""
_CHARACTERS = 16  # More than the tokens of a text stand for, on average.
_MAX_TEXT_BYTES = 256 << 20

CalibrationData = str | list[np.ndarray] | dict[str, np.ndarray] | None
"""A text, arrays by position or by name whose first axis counts the samples, or nothing."""


def read_calibration_data(path: Path) -> CalibrationData:
    if path.suffix in (".npy", ".npz"):
        positional, named = read_inputs([str(path)])
        arrays = [*positional, *named.values()]
        if positional and named:
            raise InputError(f"{path}: give its arrays all by position or all by name")
        counts = {len(array) if array.ndim else 0 for array in arrays}
        if len(counts) != 1 or not all(counts) or any(a.dtype.kind not in "biuf" for a in arrays):
            raise InputError(
                f"{path}: give arrays of numbers whose first axes count the same samples; it has "
                f"{', '.join(f'{a.dtype.name}{list(a.shape)}' for a in arrays) or 'none'}"
            )
        return named or positional
    with contextlib.closing(ByteRange.open(path)) as file:
        if file.size > _MAX_TEXT_BYTES:
            raise InputError(f"{path}: a calibration text may have {_MAX_TEXT_BYTES >> 20} MiB")
        try:
            text = file.read().decode("utf-8-sig")
        except UnicodeDecodeError:
            raise InputError(f"{path}: not a UTF-8 text, a .npy or a .npz file") from None
    if not text.strip():
        raise InputError(f"{path}: the calibration text is empty")
    return text


def text_windows(text: str, tokenizer: Any, length: int) -> np.ndarray:
    """[windows, length] ids with the tokenizer's special tokens, spread evenly over a long text."""
    if tokenizer is None:
        raise InputError("calibrating on a text needs the model's tokenizer")
    span, pieces = length * _CHARACTERS, [text]
    if len(text) > WINDOWS * span:
        starts = (at * len(text) // WINDOWS for at in range(WINDOWS))
        pieces = [text[start : start + span] for start in starts]
    rows = tokenizer(pieces, add_special_tokens=False, verbose=False)["input_ids"]
    probe = tokenizer("a", return_special_tokens_mask=True)
    ordinary = [at for at, special in enumerate(probe["special_tokens_mask"]) if not special] or [0]
    before, after = probe["input_ids"][: ordinary[0]], probe["input_ids"][ordinary[-1] + 1 :]
    own = length - len(before) - len(after)
    windows = [row[at : at + own] for row in rows for at in range(0, len(row) - own + 1, own)]
    if not windows:
        count = sum(map(len, rows))
        raise InputError(f"the calibration text has {count} tokens; give at least {own}")
    count = min(WINDOWS, len(windows))
    return np.array([before + windows[at * len(windows) // count] + after for at in range(count)])
