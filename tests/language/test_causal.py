"""Each family's cached method against transformers."""

import copy
import threading

import pytest
import torch

import runtime_shim
from serialization import ExportError, InputError
from tests import harness
from tests.language import tiny
from vkpte.causal import export_causal
from vkpte.causal.widening import in_float32


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        ("llama", torch.bfloat16),
        ("qwen2", torch.float32),
        ("qwen3", torch.float16),
        ("gpt2", torch.bfloat16),
    ],
)
def test_families(family, dtype, tmp_path):
    model = tiny.model(family, dtype)
    eager, size = copy.deepcopy(model).float(), sum(p.nbytes for p in model.parameters())
    report = export_causal(model, None, tmp_path / "m.pte", max_context=160, forward=False)
    assert (report.partitions, report.cpu_operators) == (1, ())
    assert report.delegated["vkpte.cached_attention.default"] == 2
    assert report.delegated.get("vkpte.rotary.default", 0) == (0 if family == "gpt2" else 4)
    with runtime_shim.load(report.path) as program:
        tiny.assert_decodes_like(eager, program)
        assert program.stats.weight_bytes < 1.15 * size, "the weights were widened or doubled"


@pytest.mark.parametrize("device", ["discrete", "least Vulkan", "minimal"])
def test_the_kernels_of_other_devices(device, tmp_path):
    model = tiny.model()
    report = export_causal(model, None, tmp_path / "m.pte", max_context=160, forward=False)
    with harness.load(report.path, harness.DEVICES[device]) as program:
        tiny.assert_decodes_like(model, program)


def test_half_precision(tmp_path):
    model, options = tiny.model(), {"max_context": 160, "forward": False, "precision": "fp16"}
    with runtime_shim.load(
        export_causal(model, None, tmp_path / "m.pte", **options).path
    ) as program:
        tiny.assert_decodes_like(model, program, 1e-2)


@pytest.mark.parametrize(
    ("changes", "context", "message"),
    [
        ({}, 513, "the model has 512 positions"),
        ({}, 0, "at least 4"),
    ],
)
def test_a_context_that_the_model_cannot_fill(changes, context, message, tmp_path):
    with pytest.raises(InputError, match=message):
        export_causal(tiny.model("qwen2", **changes), None, tmp_path / "m", max_context=context)


def everything_about(model):
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers()]
    return (
        [(name, type(m), m.training, sorted(vars(m))) for name, m in model.named_modules()],
        [(name, id(t), t.dtype, t.stride(), t.requires_grad, t.tolist()) for name, t in tensors],
        copy.deepcopy([vars(model.config), vars(model.generation_config)]),
    )


def test_the_callers_model_is_left_as_it_was(tmp_path):
    model = tiny.model("gpt2", torch.bfloat16, num_hidden_layers=1).train().requires_grad_(True)
    model.transformer.ln_f.eval()
    before = everything_about(model)
    with pytest.raises(InputError, match="int3"):
        export_causal(model, None, tmp_path / "m.pte", quantize="int3")
    assert everything_about(model) == before
    export_causal(model, None, tmp_path / "m.pte", max_context=160, forward=False)
    assert everything_about(model) == before
    with runtime_shim.load(tmp_path / "m.pte") as program, torch.no_grad():
        tiny.assert_decodes_like(model.eval().float(), program)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_exported_twin_shares_every_matrix(family):
    model = tiny.model(family, torch.bfloat16)
    theirs, ours = (
        [p.data_ptr() for p in m.parameters() if p.dim() == 2] for m in (model, in_float32(model))
    )
    assert ours == theirs


def test_a_model_that_cannot_be_copied(tmp_path):
    model = tiny.model()
    model.guard = threading.Lock()
    with pytest.raises(ExportError, match=r"cannot copy the modules.*lock"):
        export_causal(model, None, tmp_path / "m.pte")
