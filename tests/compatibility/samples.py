"""A sample is NAME.pte, perhaps NAME.ptd, and what to ask of it with the reference's answers.

NAME.npz has calls to make, and NAME.json the flags of a command. NAME.plan and NAME.conversation
are a compiled plan and a saved conversation of that model.
"""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from runtime_shim.generation import Generator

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


def save_record(path, **content):
    path.with_suffix(".json").write_text(json.dumps(content) + "\n")


def load_record(path):
    record = path.with_suffix(".json")
    return json.loads(record.read_text()) if record.exists() else {}


def flags_of(path, scratch):
    """The flags name files in the sample's folder, but an output goes to `scratch`."""
    record = load_record(path)
    output = ["-o", scratch / record["output"]] if "output" in record else []
    return [str(flag) for flag in (*record["flags"], *output)]


def resume(path, saved):
    """The reply to the sample's prompt in a saved conversation. It too names files there."""
    with Generator(path.with_suffix(".pte")) as generator, generator.conversation(saved) as chat:
        return chat.generate(**load_record(path)["request"])
