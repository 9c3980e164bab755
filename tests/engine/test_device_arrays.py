import gc

import numpy as np
import pytest
import torch

import vulkan_backend
from runtime_shim import DeviceArray
from runtime_shim.player.device.transfer import Transfer
from serialization import InputError
from tests.comparing import assert_matches
from tests.harness import DEVICES, Function, load

X = torch.randn(3, 5)
FIRST, SECOND = Function(lambda x: (x * 2, x.argmax(1))), Function(lambda x, i: x[:, i] + 1)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arrays")
    vulkan_backend.export(FIRST, (X,), folder / "first.pte")
    vulkan_backend.export(SECOND, FIRST(X), folder / "second.pte")
    return folder / "first.pte", folder / "second.pte"


@pytest.mark.parametrize("device", ["native", "discrete"])
def test_outputs_pass_between_programs_without_reaching_the_host(paths, device, monkeypatch):
    with load(paths[0], DEVICES[device]) as first, load(paths[1], DEVICES[device]) as second:
        with monkeypatch.context() as patch:
            patch.delattr(Transfer, "read")
            between = first.run_on_device(X)
            first.run_on_device(-X)  # A later run leaves them alone.
            (result,) = second.run_on_device(*between)
        assert isinstance(result, DeviceArray)
        assert_matches([np.asarray(array) for array in between], FIRST(X))
    assert_matches([result.numpy()], SECOND(*FIRST(X)))


def test_an_array_of_another_device_goes_through_the_host(paths):
    with load(paths[0]) as first, load(paths[1], DEVICES["discrete"]) as second:
        assert_matches(second.run(*first.run_on_device(X)), SECOND(*FIRST(X)))


def test_a_wrong_array_is_named_and_a_dropped_one_is_freed(paths):
    with load(paths[0]) as program:
        program.run(X)
        gc.collect()
        before = program.stats.device_bytes
        doubled, indices = program.run_on_device(X)
        assert program.stats.device_bytes > before
        with pytest.raises(InputError, match="int64"):
            program.run(indices)
        del doubled, indices
        gc.collect()
        assert program.stats.device_bytes == before
