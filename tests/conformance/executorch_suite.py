"""ExecuTorch's operator suite through our exporter and runtime.

`python -m tests.conformance.executorch_suite [NAME...]` runs every case, or those of the tests
whose names contain a NAME. It fails unless all are right and 95% run wholly on the device.
"""

import contextlib
import importlib
import inspect
import pkgutil
import sys
import tempfile
import unittest
import zlib
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import torch
from executorch.backends.test.suite import operators

import runtime_shim
import vulkan_backend
from tests.comparing import assert_matches


def suite_tests():
    """Name to function. A test holds one case or several."""
    tests = {}
    for module in pkgutil.iter_modules(operators.__path__):
        members = vars(importlib.import_module(f"{operators.__name__}.{module.name}"))
        tests |= {f"{module.name}.{k}": v for k, v in members.items() if k.startswith("test_")}
    return tests


class _Collector:
    """Stands where the suite expects its test runner."""

    _flow = SimpleNamespace(quantize=False)

    def __init__(self):
        self.cases = []

    def lower_and_run_model(self, model, inputs, dynamic_shapes=None, **_):
        self.cases.append((model.eval(), inputs, dynamic_shapes))


def cases_of(name, test):
    torch.manual_seed(zlib.crc32(name.encode()))
    collector = _Collector()
    with contextlib.suppress(unittest.SkipTest):  # The suite switches a few of its tests off.
        test(collector, *[torch.float32][: len(inspect.signature(test).parameters) - 1])
    return collector.cases


def eager_answer(model, inputs):
    """None if eager PyTorch rejects the case."""
    with torch.no_grad(), contextlib.suppress(RuntimeError, TypeError, ValueError, IndexError):
        return model(*(x.clone() if torch.is_tensor(x) else x for x in inputs))


def run_case(model, inputs, dynamic_shapes, path):
    """The CPU operators that the case needs, or None if eager PyTorch rejects it."""
    if (expected := eager_answer(model, inputs)) is None:
        return None
    report = vulkan_backend.export(model, inputs, path, dynamic_shapes=dynamic_shapes)
    with runtime_shim.load(path) as program:
        flat = torch.utils._pytree.tree_leaves(inputs)
        assert_matches(program.run(*flat), expected, tolerance=1e-4)
    return report.cpu_operators


def main(wanted):
    totals = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for name, test in suite_tests().items():
            if wanted and not any(part in name for part in wanted):
                continue
            for number, case in enumerate(cases_of(name, test)):
                try:
                    on_cpu = run_case(*case, Path(folder, "m.pte"))
                    outcome = "not eager" if on_cpu is None else "cpu" if on_cpu else "device"
                    detail = on_cpu
                except Exception as error:
                    outcome, detail = "wrong", " ".join(repr(error).split())[:400]
                totals[outcome] += 1
                if outcome != "device":
                    print(f"{outcome}: {name}[{number}] {detail or ''}", flush=True)
    ran = totals.total() - totals["not eager"]
    print(f"{ran} cases: {ran - totals['wrong']} right, {totals['device']} wholly on the device")
    return not ran or totals["wrong"] > 0 or totals["device"] < 0.95 * ran


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
