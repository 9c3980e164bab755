"""A sample is NAME.pte, perhaps NAME.ptd, and NAME.npz: calls to make, with eager's answers."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

RELEASES = Path(__file__).with_name("releases")


class Call(NamedTuple):
    method: str
    inputs: list[np.ndarray]
    outputs: list[np.ndarray]


def save_calls(path, calls):
    arrays = {"methods": np.array([call.method for call in calls])}
    for number, call in enumerate(calls):
        arrays |= {f"{number} in {at}": array for at, array in enumerate(call.inputs)}
        arrays |= {f"{number} out {at}": array for at, array in enumerate(call.outputs)}
    np.savez_compressed(path.with_suffix(".npz"), **arrays)


def load_calls(path):
    with np.load(path.with_suffix(".npz")) as arrays:

        def starting(prefix):
            return [arrays[name] for name in arrays if name.startswith(prefix)]

        return [
            Call(str(method), starting(f"{number} in "), starting(f"{number} out "))
            for number, method in enumerate(arrays["methods"])
        ]
