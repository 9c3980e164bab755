"""A model in mapped files is exported without becoming resident."""

import sys

import pytest
import torch
import transformers

from tests.language import decoders
from vkpte.sources import paging
from vkpte.sources.pretrained import Checkpoint
from vulkan_backend import export
from vulkan_backend.ir.paging import Spill, page_out
from vulkan_backend.quantise.schemes import BlockScheme

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def mapping_of(tensor):
    """The path of its mapping, and the resident bytes."""
    with open("/proc/self/smaps") as maps:
        lines = [line.split() for line in maps]
    for at, words in enumerate(lines):
        low, _, high = words[0].partition("-")
        if high and int(low, 16) <= tensor.data_ptr() < int(high, 16):
            resident = next(int(each[1]) for each in lines[at:] if each[0] == "Rss:")
            return " ".join(words[5:]), resident * 1024
    raise AssertionError("it is not mapped")


def test_only_pages_that_a_file_holds_are_given_up(tmp_path):
    values = torch.arange(1 << 20).float()
    values.numpy().tofile(tmp_path / "w")
    clean, changed = (torch.from_file(str(tmp_path / "w"), size=1 << 20) for _ in range(2))
    spilled, plain = Spill(tmp_path).copy(values), values.clone()
    changed[5000] = -1
    for tensor in clean, changed, spilled, plain:
        tensor.sum()
        page_out(tensor)
    assert mapping_of(spilled)[1] == 0
    assert changed[5000] == -1
    assert all(torch.equal(tensor, values) for tensor in (clean, spilled, plain))
    assert [path.name for path in tmp_path.iterdir()] == ["w"]


def test_two_methods_round_a_mapped_weight_once_and_leave_it_out(tmp_path, monkeypatch):
    layer, x = torch.nn.Linear(512, 512).eval(), torch.ones(1, 512)
    layer.weight.data = Spill(tmp_path).copy(layer.weight.data)
    rounded, stages, store = [], [], BlockScheme.store
    monkeypatch.setattr(BlockScheme, "store", lambda *a: rounded.append(1) or store(*a))
    methods, options = {"a": layer, "b": layer}, {"quantize": "int4", "on_stage": stages.append}
    export(methods, dict.fromkeys(methods, (x,)), tmp_path / "m.pte", **options)
    assert (len(rounded), mapping_of(layer.weight)[1]) == (1, 0)
    assert stages == ["tracing", "quantising the weights", "writing"]


def test_experts_that_transformers_stacks_go_to_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(paging, "_CONVERTED_IN_MEMORY", 0)
    decoders.model_of("mixtral", intermediate_size=256).save_pretrained(tmp_path / "source")
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "source").state_dict()
    got = Checkpoint(str(tmp_path / "source"), spill_folder=tmp_path).causal_model().state_dict()
    assert all(torch.equal(got[name], values) for name, values in expected.items())
    stacked = [mapping_of(values)[0] for name, values in got.items() if ".experts." in name]
    assert stacked
    assert all(path.startswith(str(tmp_path)) and "(deleted)" in path for path in stacked)
