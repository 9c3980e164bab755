"""`vkpte export` runs its file against the model, and keeps no wrong one."""

import dataclasses
import os
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import runtime_shim
import vulkan_backend
from runtime_shim.compiler.kernels.elementwise import compute_into
from runtime_shim.compiler.operators import OPERATORS, canonical_name
from runtime_shim.player.device import physical
from serialization import DeviceError
from tests.harness import Function
from tests.models.architectures import DECODER
from tests.models.checkpoints import bert, save, tokenizer
from vkpte.causal import cache
from vkpte.checking import check
from vkpte.sources import load_source
from vulkan_backend.quantise import schemes

pytestmark = pytest.mark.usefixtures("folder")
SHARDED = ["--weights", "m.ptd", "--shard-size", "16KiB"]


def files():
    return {path: path.read_bytes() if path.is_file() else None for path in Path().rglob("*")}


def scale_kernel(monkeypatch, operator, factor, when=lambda shape: True):
    """A planted fault: the runtime's result for that operator is off by a factor."""
    right = OPERATORS[name := canonical_name(operator)]

    def function(planner, *args):
        result = right.function(planner, *args)
        compute_into(planner, "mul", result, result, factor if when(result.shape) else 1.0)
        return result

    monkeypatch.setitem(OPERATORS, name, dataclasses.replace(right, function=function))


def assert_refused(vkpte, cause, *arguments):
    before = files()
    result = vkpte("export", *arguments, "-o", "m.pte")
    assert result.status == 1
    assert "m.pte is not written" in result.err and cause in result.err
    assert files() == before


def traced(model, *inputs):
    torch.export.save(torch.export.export(model, inputs), "traced.pt2")
    return "traced.pt2"


@pytest.mark.parametrize(
    ("options", "operator", "factor", "most"),
    [
        ([], "aten.linear.default", 1.01, 1e-5),
        (["--precision", "fp16"], "aten.linear.default", 1.2, 5e-3),
        (["--quantize", "int8"], "aten._weight_int8pack_mm.default", 1.01, 0.02),
        (["--quantize", "int4"], "linear_blocks.default", 1.01, 0.2),
    ],
)
def test_rounding_passes_and_a_fault_does_not(options, operator, factor, most, vkpte, monkeypatch):
    found = vkpte("export", "base.pt2", "-o", "m.pte", "--json", *options, *SHARDED).json
    verdict = found["check"]
    assert verdict["checked"] and 0 <= verdict["gap"] < most
    if "--quantize" in options:
        assert verdict["gap_after_rounding"] < 1e-5 < verdict["gap"]
    assert all(Path(name).is_file() for name in (found["path"], *found["data_files"]))
    scale_kernel(monkeypatch, operator, factor)
    assert_refused(vkpte, "the gap in forward's output 'logits'", "base.pt2", *options, *SHARDED)


def test_a_wrong_quantiser_is_not_its_own_judge(vkpte, monkeypatch):
    right = schemes._short
    monkeypatch.setattr(schemes, "_short", lambda scales: right(scales / 2))
    assert_refused(vkpte, "more than rounding explains", "base.pt2", "--quantize", "int4")


def test_a_matrix_that_export_computes_is_judged_by_its_precision(vkpte):
    model = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(32, 16))
    source = traced(model, torch.randn(4, 32))
    verdict = vkpte("export", source, "-o", "m.pte", "--quantize", "int8", "--json").json["check"]
    assert verdict["gap_after_rounding"] is None
    assert 1e-3 < verdict["gap"] < verdict["tolerance"]


def test_a_gap_that_only_int4s_rounding_could_explain_is_no_check(vkpte):
    model = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(32, 16))
    result = vkpte("export", traced(model, torch.randn(4, 32)), "-o", "m.pte", "--quantize", "int4")
    assert "not checked: the model cannot be run with the file's int4 weights" in result.out


def test_a_tied_int4_stock_file_is_held_to_float32s_limit(vkpte):
    class Tied(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(64, 64)

        def forward(self, ids):
            return torch.nn.functional.linear(self.table(ids).tanh(), self.table.weight)

    options = "--quantize", "int4", "--target", "stock", "--json"
    found = vkpte("export", traced(Tied(), torch.arange(5)), "-o", "m.pte", *options).json
    assert (found["check"]["checked"], found["check"]["tolerance"]) == (True, 1e-3)


@pytest.mark.parametrize(("rows", "cause"), [(3, "[3, 2]"), (99, "[99, 2]")])
def test_a_fault_at_only_the_smallest_or_largest_size_is_caught(rows, cause, vkpte, monkeypatch):
    sizes = ({0: 3 * torch.export.Dim("n", min=1, max=33)},)
    program = torch.export.export(Function(torch.exp), (torch.ones(9, 2),), dynamic_shapes=(sizes,))
    torch.export.save(program, "sized.pt2")
    assert "also resized to [3, 2], [99, 2]" in vkpte("export", "sized.pt2", "-o", "m.pte").out
    scale_kernel(monkeypatch, "aten.exp.default", 1.1, lambda shape: shape[0] == rows)
    assert_refused(vkpte, f"with an input of {cause}", "sized.pt2")


@pytest.mark.slow
def test_a_model_that_changes_its_path_for_long_texts_is_refused_past_that_length(vkpte):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BigBirdConfig(
        **sizes, num_hidden_layers=1, block_size=4, num_random_blocks=1, max_position_embeddings=64
    )
    save("hf", transformers.BigBirdForSequenceClassification(config))
    assert_refused(vkpte, "give --max-length 28", "hf", "--length", "8", "--max-length", "64")
    result = vkpte("export", "hf", "-o", "m.pte", "--length", "8", "--max-length", "28")
    assert "also resized to [1, 1], [1, 28]" in result.out


def test_trying_a_model_on_short_texts_does_not_switch_its_path():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BigBirdConfig(**sizes, num_hidden_layers=1)
    save("hf", transformers.BigBirdForSequenceClassification(config), tokenizer())
    source = load_source("hf", task=True)
    kinds = {getattr(module, "attention_type", None) for module in source.model.modules()}
    assert kinds == {None, "block_sparse"}


def test_a_lost_input_is_caught(vkpte, monkeypatch):
    save("hf", bert(), tokenizer())
    assert "a sample from its tokenizer" in vkpte("export", "hf", "-o", "m.pte").out

    def forgetful(*args, **options):
        source = load_source(*args, **options)
        del source.inputs["token_type_ids"]
        return source

    monkeypatch.setattr("vkpte.sources.load_source", forgetful)
    assert_refused(vkpte, "the gap in", "hf")


def test_given_inputs_are_the_sample_and_the_model_is_freed_first(vkpte, monkeypatch):
    save("hf", bert())
    np.savez("ids.npz", input_ids=np.array([[5, 6, 7]]))
    models, alive, load = [], [], runtime_shim.load

    def watched(*args, **options):
        source = load_source(*args, **options)
        models.append(weakref.ref(source.model.classifier.weight))
        return source

    monkeypatch.setattr("vkpte.sources.load_source", watched)
    monkeypatch.setattr(
        runtime_shim, "load", lambda *a, **k: alive.append(models[0]()) or load(*a, **k)
    )
    verdict = vkpte("export", "hf", "-o", "m.pte", "-i", "ids.npz", "--json").json["check"]
    assert (verdict["inputs"], verdict["checked"], alive) == ("the given inputs", True, [None])


def test_a_language_model_is_checked_through_its_cache(vkpte, monkeypatch):
    options = ["--quantize", "int4", "--cache-precision", "fp32"]
    config = transformers.LlamaConfig(**DECODER, initializer_range=0.2)
    save("hf", transformers.LlamaForCausalLM(config).bfloat16(), tokenizer())
    verdict = vkpte("export", "hf", "-o", "m.pte", "--json", *options).json["check"]
    assert verdict["gap_after_rounding"] < 1e-4 < 0.01 < verdict["gap"]
    assert f"[1, {config.max_position_embeddings}]" in verdict["sizes"]

    def forgetful(self, *args, **named):
        if torch.compiler.is_exporting():
            self.values.mul_(0)
        return update(self, *args, **named)

    update = cache._Keys.update
    monkeypatch.setattr(cache._Keys, "update", forgetful)
    assert_refused(vkpte, "the decode step's logits", "hf", *options)


def test_the_check_leaves_state_and_inputs_as_they_were(vkpte):
    class Total(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.ones(3))

        def forward(self, x):
            return self.total.add_(x.mul_(2)) * 1

    assert (
        "checked: a gap of 0" in vkpte("export", traced(Total(), torch.ones(3)), "-o", "m.pte").out
    )
    with runtime_shim.load("m.pte") as program:
        assert program.run(np.zeros(3, np.float32))[0].tolist() == [1, 1, 1]


def test_integers_and_a_program_without_examples(vkpte, monkeypatch):
    sizes = ({0: torch.export.Dim("n", max=99)},)
    function = Function(lambda x: (x.exp() * 10).long())
    program = torch.export.export(function, (torch.ones(9),), dynamic_shapes=(sizes,))
    program.example_inputs = None
    torch.export.save(program, "bare.pt2")
    assert "with made-up inputs" in vkpte("export", "bare.pt2", "-o", "m.pte").out
    scale_kernel(monkeypatch, "aten.exp.default", 2.0)
    assert_refused(vkpte, "elements of forward's output", "bare.pt2")


def test_a_large_file_is_streamed(vkpte, monkeypatch):
    budgets, load = [], runtime_shim.load
    monkeypatch.setattr(check, "_BUDGET", 1)
    monkeypatch.setattr(check, "_LARGE_FILE", 0)
    monkeypatch.setattr(
        runtime_shim, "load", lambda *a, **k: budgets.append(k["memory_budget"]) or load(*a, **k)
    )
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
    report = vkpte("export", traced(model, torch.ones(1, 256)), "-o", "m.pte", "--json").json
    assert report["check"]["checked"] and budgets[0] < report["weight_bytes"]


def test_what_is_not_checked_says_so(vkpte, monkeypatch):
    noisy = traced(Function(lambda x: x + torch.rand(3)), torch.ones(3))
    assert "not checked: the model draws random" in vkpte("export", noisy, "-o", "m.pte").out
    blank = traced(Function(lambda x: x.log()), -torch.ones(3))
    assert "no output is finite" in vkpte("export", blank, "-o", "m.pte").out
    scale_kernel(monkeypatch, "aten.linear.default", 2.0)
    assert "not checked: --no-check" in vkpte("export", "base.pt2", "-o", "m.pte", "--no-check").out

    def none():
        raise DeviceError("no Vulkan device")

    monkeypatch.setattr(physical, "_physical_devices", none)
    verdict = vkpte("export", "base.pt2", "-o", "new.pte", "--json").json["check"]
    assert (verdict["checked"], verdict["reason"]) == (False, "no Vulkan device")
    assert Path("new.pte").is_file()


@pytest.mark.parametrize("step", range(3))
def test_a_failure_while_files_are_moved_leaves_the_old_program_whole(step, vkpte, monkeypatch):
    model = torch.export.load("base.pt2")
    vulkan_backend.export(model, None, "m.pte", weights="m.ptd", precision="fp16")
    os.chmod("m.ptd", 0o600)
    before, replace, moves = Path("m.pte").read_bytes(), os.replace, iter(range(99))

    def failing(source, target):
        if Path(target).parent == Path() and next(moves) == step:
            raise OSError("planted")
        replace(source, target)

    monkeypatch.setattr(os, "replace", failing)
    result = vkpte("export", "base.pt2", "-o", "m.pte", "--weights", "m.ptd", "--no-check")
    assert result.status == (step < 2)  # There are two moves.
    assert (Path("m.pte").read_bytes() == before) == (step < 2)
    assert vkpte("verify", "m.pte").status == 0
    assert step < 2 or not list(Path().glob("*.replaced-*"))
    assert Path("m.ptd").stat().st_mode & 0o777 == 0o600


def test_an_export_removes_the_spare_that_a_killed_one_left(vkpte):
    (spare := Path("m.replaced-0123abcd.ptd")).touch()
    result = vkpte("export", "base.pt2", "-o", "m.pte", "--weights", "m.ptd", "--no-check")
    assert (result.status, spare.exists()) == (0, False)


@pytest.mark.parametrize(
    "arguments",
    [
        ["base.pt2", "-o", "base.pt2"],
        ["base.pt2", "-o", "./base.npy", "--object", "a=base.npy"],
        ["base.pt2", "-o", "base.pte", "--object", "a=base.pte"],
        [".", "-o", "base.npy", "-i", "x=base.npy"],
        [".", "-o", "in.npz"],
    ],
)
def test_an_input_is_not_overwritten(arguments, vkpte):
    before = files()
    assert "is one of this export's inputs" in vkpte("export", *arguments).err
    assert files() == before


def test_another_programs_weights_are_not_overwritten(vkpte):
    assert vkpte("weights", "split", "tuned.pte", "-o", "other.pte").status == 0
    before = files()
    result = vkpte("export", "base.pt2", "-o", "m.pte", "--weights", "other.ptd")
    assert "other.pte needs" in result.err
    assert files() == before
