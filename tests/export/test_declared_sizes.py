"""A size that is declared runs: through a graph for each side of a branch, if need be."""

import itertools
import math
import re

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.export import Dim

import runtime_shim
import vkpte.debugging
from runtime_shim import debugging
from runtime_shim.ahead_of_time import compile_model
from serialization import ExportError, InputError
from tests.comparing import assert_within
from tests.export.checks import Model, check, check_without_torch, metadata, weight, weight_blobs
from vulkan_backend import export, optional

rn = torch.randn


def graphs(report):
    return 1 + len(metadata(report.path).methods["forward"].variants)


def lengths(*sizes, shape=()):
    return [(rn(*shape, size),) for size in sizes]


def shifted_windows(m, x):
    """As Swin does: pad only if it is needed, and attend over one window if that holds it all."""
    length = x.shape[1]
    if length <= 4:
        return m.mix(x).softmax(1)
    if length % 4:
        x = F.pad(x, (0, 0, 0, 4 - length % 4))
    return m.mix(x.roll(2, 1).view(2, -1, 4, 8)).softmax(2).view(2, -1, 8)[:, :length]


@pytest.fixture(scope="module")
def windows(tmp_path_factory):
    model = Model(shifted_windows, mix=nn.Linear(8, 8))
    later = [(rn(2, length, 8),) for length in range(2, 21)]
    dynamic = [{1: Dim("n", min=2, max=20)}]
    folder = tmp_path_factory.mktemp("windows")
    return model, check_without_torch(folder, model, rn(2, 9, 8), later=later, dynamic=dynamic)


def test_each_side_of_a_branch_is_a_graph_over_the_same_weights(windows):
    _, report = windows
    assert (graphs(report), report.methods, report.notes) == (3, ("forward",), ())
    assert len(weight_blobs(report.path)) == 2
    with runtime_shim.load(report.path) as program:
        assert list(program.methods) == ["forward"]
        assert program.signature().inputs[0].shape == (2, 20, 8)
        program.prepack()
        with pytest.raises(InputError, match="none of its 3 graphs"):
            program.run(rn(2, 21, 8))


def test_the_tools_follow_the_graph_that_runs(windows):
    model, report = windows
    for length in 3, 8:
        found = vkpte.debugging.compare(model, report.path, (rn(2, length, 8),))
        assert found.operators and not found.first_divergence
    with runtime_shim.load(report.path) as program:
        assert debugging.profile(program, [rn(2, 3, 8)], runs=1).calls


def test_the_graphs_are_one_method_of_a_compiled_file(windows, tmp_path):
    assert compile_model(windows[1].path, tmp_path / "m.plan", profiles=[]).methods == ("forward",)


def test_the_graphs_share_their_state(tmp_path):
    def body(m, x):
        return m.total.add_(x.sum() if x.shape[0] > 3 else -x.sum()) * 1

    model = Model(body, total=torch.zeros(1))
    later, dynamic = lengths(2, 7, 3, 1, 8), [{0: Dim("n", max=8)}]
    check_without_torch(tmp_path, model, rn(5), later=later, dynamic=dynamic)


@pytest.mark.parametrize("side", [pytest.param(12, marks=pytest.mark.slow), 20])
def test_a_backbone_takes_its_own_size_and_any_other(side, tmp_path):
    config = transformers.Dinov2Config(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=2, image_size=12, patch_size=4
    )

    def body(m, x):
        return m.net(x).last_hidden_state

    model = Model(body, net=transformers.Dinov2Model(config))
    later = [(rn(1, 3, h, w),) for h, w in itertools.product((8, 12, 20), repeat=2)]
    dynamic = [{2: 4 * Dim("h", min=2, max=5), 3: 4 * Dim("w", min=2, max=5)}]
    check_without_torch(tmp_path, model, rn(1, 3, side, side), later=later, dynamic=dynamic)


def test_a_guard_that_always_holds_leaves_one_graph(tmp_path):
    """torch cannot prove that the padded length is a multiple of the stride."""

    def body(m, x):
        padded = F.pad(x, (0, -x.shape[1] % 3))
        return m.conv(padded.view(1, -1, 3).transpose(1, 2))

    model, dynamic = Model(body, conv=nn.Conv1d(3, 2, 2)), [{1: Dim("n", min=9, max=40)}]
    later = lengths(9, 10, 11, 40, shape=(1,))
    report = check_without_torch(tmp_path, model, rn(1, 20), later=later, dynamic=dynamic)
    assert graphs(report) == 1
    assert metadata(report.path).methods["forward"].conditions == []


def test_torchs_choice_of_a_convolutions_backend_divides_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("vulkan_backend.frontend.decompose._MANY_NODES", 0)
    model = Model(lambda m, x: m.conv(x), conv=nn.Conv2d(4, 2, 3, padding=1))
    dynamic = [{2: Dim("h", min=8, max=200), 3: Dim("w", min=8, max=200)}]
    report = check_without_torch(tmp_path, model, rn(1, 4, 9, 9), dynamic=dynamic)
    assert graphs(report) == 1


def test_sizes_that_the_model_refuses_are_refused_with_no_note(tmp_path):
    model, dynamic = Model(lambda m, x: x.view(-1, 4).sum(1)), [{0: Dim("n", max=40)}]
    report = check_without_torch(tmp_path, model, rn(12), later=lengths(4, 40), dynamic=dynamic)
    assert (graphs(report), report.notes) == (1, ())
    with runtime_shim.load(report.path) as program, pytest.raises(InputError, match=r"% 4\) == 0"):
        program.run(rn(13))


def test_a_side_that_cannot_be_traced_is_refused_and_noted(tmp_path):
    model = Model(lambda m, x: x * 2 if x.shape[0] < 6 or x.sum() > 0 else x)
    report = check_without_torch(tmp_path, model, rn(4), dynamic=[{0: Dim("n", max=9)}])
    (note,) = report.notes
    assert re.search(r"as when inputs_0.shape\[0\] is 8: .*depends on a tensor's values", note)


def test_a_loop_over_blocks_gets_no_graph_for_each_count(tmp_path):
    model = Model(lambda m, x: sum(block.sum() * at for at, block in enumerate(x.split(4))) + x)
    report = check_without_torch(tmp_path, model, rn(7), dynamic=[{0: Dim("n", max=200)}])
    (note,) = report.notes
    assert graphs(report) == 1 and "more than 8 graphs" in note


def test_a_ratio_that_fixes_a_size_names_its_line(tmp_path):
    class Stretch(nn.Module):
        def forward(self, x):
            return F.interpolate(torch.ones(1, 1, 8), scale_factor=x.shape[0] / 8, mode="linear")

    line, shapes = Stretch.forward.__code__.co_firstlineno + 1, {"x": {0: Dim("n", max=40)}}
    with pytest.raises(ExportError, match=rf"declared dynamic.*test_declared_sizes.py:{line}"):
        export(Stretch(), (rn(12),), tmp_path / "m.pte", dynamic_shapes=shapes)


def test_sampling_heads_take_any_batch(tmp_path):
    """Deformable attention folds its heads into the batch."""

    def body(m, x):
        maps = x.view(-1, 2, 3, 4, 4).flatten(0, 1)
        places = m.offsets(x.mean((2, 3))).view(-1, 5, 1, 2).tanh()
        return F.grid_sample(maps, places, align_corners=False).view(x.shape[0], 6, 5).mT

    model, later = Model(body, offsets=nn.Linear(6, 20)), [(rn(n, 6, 4, 4),) for n in (1, 4)]
    check_without_torch(
        tmp_path, model, rn(2, 6, 4, 4), later=later, dynamic=[{0: Dim("n", max=4)}]
    )


def test_an_example_of_size_one_still_gives_a_dynamic_size(tmp_path):
    model, dynamic = Model(lambda m, x: x - x.mean()), [{0: Dim("n", max=9)}]
    report = check_without_torch(tmp_path, model, rn(1), later=lengths(2, 9), dynamic=dynamic)
    assert graphs(report) == 1


def test_an_optional_input_is_filled_for_every_graph(tmp_path):
    model, n = Model(lambda m, x, y: x + y if x.shape[0] > 3 else x - y), Dim("n", max=8)
    examples, path = (rn(5), optional(rn(5), 2.0)), tmp_path / "m.pte"
    export(model, examples, path, dynamic_shapes=(({0: n}, {0: n}),))
    with runtime_shim.load(path) as program:
        for x in rn(2), rn(8):
            assert_within(program.run(x), model(x, 2.0))


def test_a_list_of_examples_gives_a_graph_for_each_size(tmp_path):
    model = Model(lambda m, x: m.f(x) + torch.ones(int(x.shape[0]), 1), f=nn.Linear(8, 8))
    examples = [(rn(n, 8),) for n in (3, 5, 3, 20)]
    samples = [(rn(5, 8),), (rn(20, 8),)]
    report = export(model, examples, tmp_path / "m.pte", quantize="int8", calibration=samples)
    assert graphs(report) == 3
    with runtime_shim.load(report.path) as program:
        for inputs in examples:
            assert_within(program.run(*inputs), model(*inputs), 2e-2)
        with pytest.raises(InputError, match="none of its 3 graphs"):
            program.run(rn(4, 8))


def test_examples_that_differ_in_more_than_sizes_are_refused(tmp_path):
    model = Model(lambda m, x: x.squeeze())
    with pytest.raises(InputError, match="only in their tensors' sizes"):
        export(model, [(rn(2),), (rn(2, 2),)], tmp_path / "m.pte")
    with pytest.raises(ExportError, match="other number, rank or dtype"):
        export(model, [(rn(2),), (rn(1),)], tmp_path / "m.pte")
    with pytest.raises(InputError, match="cannot choose a graph"):
        export(model, [(rn(2),), (rn(3),)], tmp_path / "m.pte", target="stock")


FUNCTIONS = {
    "root": lambda n: torch.sym_int(math.sqrt(n)),
    "power of a half": lambda n: math.ceil(n**0.5),
    "cube root": lambda n: round(n ** (1 / 3)),
    "power of two": lambda n: 2 ** (n // 8),
    "floor of a power": lambda n: math.floor(n**1.5 / 9),
    "rounded-up quotient": lambda n: math.ceil(n / 7),
}


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_roots_and_powers_of_a_size_are_found_in_the_delegate(kind, tmp_path):
    def body(m, x):
        return x.sum() + torch.arange(FUNCTIONS[kind](x.shape[0]))

    later, dynamic = lengths(*range(8, 66)), [{0: Dim("n", min=8, max=65)}]
    report = check_without_torch(tmp_path, Model(body), rn(30), later=later, dynamic=dynamic)
    assert compile_model(report.path, tmp_path / "m.plan", profiles=[]).methods == ("forward",)


def test_a_grid_is_made_of_a_square_number_of_tokens(tmp_path):
    def body(m, x):
        side = torch.sym_int(math.sqrt(x.shape[0]))
        return F.avg_pool2d(x.view(1, side, side), 2).lgamma()

    path, model = tmp_path / "m.pte", Model(body)
    export(model, (rn(25),), path, dynamic_shapes=(({0: Dim("n", min=16, max=100)},),))
    with runtime_shim.load(path) as program:
        for x in torch.rand(16), torch.rand(81):
            assert_within(program.run(x), model(x))
        with pytest.raises(InputError, match="traced only for"):
            program.run(rn(26))


def test_a_codec_that_keeps_its_strides_in_tensors(tmp_path):
    config = transformers.MimiConfig(
        hidden_size=8, num_filters=2, upsampling_ratios=[3, 2], codebook_size=4, codebook_dim=4
    )
    encoder = transformers.models.mimi.modeling_mimi.MimiEncoder(config)
    model, dynamic = Model(lambda m, x: m.net(x), net=encoder), [{2: Dim("n", min=30, max=90)}]
    later = lengths(30, 31, 35, 89, shape=(1, 1))
    report = check_without_torch(tmp_path, model, rn(1, 1, 50), later=later, dynamic=dynamic)
    assert (graphs(report), report.partitions) == (1, 1)


def test_a_branch_on_a_constant_buffer_is_taken(tmp_path):
    model = Model(
        lambda m, x: x[: m.sizes[1]] * m.scale.item() if m.is_on else x,
        is_on=torch.tensor(True),
        sizes=torch.tensor([1, 3]),
        scale=torch.tensor(0.1),
    )
    assert check_without_torch(tmp_path, model, rn(5)).partitions == 1


def counted(m, x):
    y = x * m.count.item()
    m.count.add_(1)
    return y


def through_a_view(m, x):
    sizes = m.count.repeat(2)
    sizes[0] = (x > 0).sum()
    return x * sizes.sum().item()


@pytest.mark.parametrize("body", [counted, through_a_view])
def test_a_scalar_that_is_written_is_no_constant(body, tmp_path):
    model = Model(body, count=torch.tensor(2))
    check(tmp_path, model, rn(4), later=lengths(4, 4, 4), cpu=None)


def test_nor_is_one_that_is_replaceable(tmp_path):
    model = Model(lambda m, x: x * m.w if m.flag else x, flag=torch.tensor(True), w=weight(2))
    with pytest.raises(ExportError, match="depends on a tensor's values"):
        export(model, (rn(2),), tmp_path / "m.pte", replaceable=["flag"])
