"""One script against ExecuTorch's runtime and against ours."""

import io

import executorch.runtime
import numpy as np
import pytest
import torch
from executorch.exir import to_edge

import runtime_shim
from serialization import InputError
from tests.harness import Function

X = torch.arange(6.0).view(2, 3)


@pytest.fixture(scope="module")
def pte():
    traced = torch.export.export(Function(lambda x: (x * 2, x.argmax(1))), (X,))
    return to_edge(traced).to_executorch().buffer


def script(module, pte):
    runtime = module.Runtime.get()
    program = runtime.load_program(io.BytesIO(pte), verification=module.Verification.Minimal)
    method = program.load_method("forward")
    meta = method.metadata
    tensors = meta.input_tensor_meta(0), program.metadata("forward").output_tensor_meta(1)
    return (
        program.method_names,
        (meta.name(), meta.num_inputs(), meta.num_outputs()),
        [(t.sizes(), t.dtype(), t.nbytes(), t.is_memory_planned()) for t in tensors],
        [(type(y), y.dtype, y.tolist()) for y in method.execute([X])],
    )


def test_a_script_gives_the_same_on_both(pte):
    assert script(runtime_shim, pte) == script(executorch.runtime, pte)


def test_numpy_in_gives_numpy_out(pte):
    method = runtime_shim.Runtime.get().load_program(pte).load_method("forward")
    assert isinstance(method.execute([X.numpy()])[0], np.ndarray)


def test_what_is_missing_is_named(pte):
    runtime = runtime_shim.Runtime.get()
    with pytest.raises(InputError, match="no method 'encode'"):
        runtime.load_program(pte).load_method("encode")
