"""What tracing assumed of the sizes is checked at run time, and nothing more than that."""

import itertools

import pytest
import torch
from executorch.exir import to_edge_transform_and_lower
from torch import nn
from torch.export import Dim

import runtime_shim
from serialization import ExportError, InputError
from serialization.extras.conditions import Condition
from tests.comparing import assert_within
from tests.export.checks import Model, metadata
from tests.models import architectures
from vulkan_backend import VulkanPartitioner, export

rn = torch.randn


def free(most=8):
    return Dim.DYNAMIC(max=most)


class Pair(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, image, mask):
        return self.body(image, mask)


def accepted(source, model, shapes):
    """Those of the shapes that run. Each of them must give the model's answer."""
    found = []
    with runtime_shim.load(source) as program:
        for each in shapes:
            inputs = [rn(shape) for shape in each]
            try:
                outputs = program.run(*inputs)
            except InputError:
                continue
            assert_within(outputs, model(*inputs))
            found.append(each)
    return found


def exported(folder, model, examples, dynamic):
    return export(model, examples, folder / "m.pte", dynamic_shapes=(tuple(dynamic),)).path


def through_pt2(folder, model, examples, dynamic):
    program = torch.export.export(model, examples, dynamic_shapes=(tuple(dynamic),))
    torch.export.save(program, folder / "m.pt2")
    return export(torch.export.load(folder / "m.pt2"), None, folder / "m.pte").path


def through_partitioner(folder, model, examples, dynamic):
    program = torch.export.export(model, examples, dynamic_shapes=(tuple(dynamic),))
    edge = to_edge_transform_and_lower(program, partitioner=[VulkanPartitioner()])
    return edge.to_executorch().buffer


BRANCHES = {
    "order": lambda h, w: h > w,
    "one size": lambda h, w: w != 3,
    "area": lambda h, w: h * w > 12,
    "ratio": lambda h, w: h / w > 1.2,
    "longer side": lambda h, w: torch.sym_max(h, w) > 5,
    "difference": lambda h, w: (h - w) % 2 == 0,
}


@pytest.mark.parametrize(
    ("kind", "route"),
    [(kind, exported) for kind in BRANCHES]
    + [
        (kind, route) for kind in ("order", "ratio") for route in (through_pt2, through_partitioner)
    ],
)
def test_only_the_traced_branches_sizes_run(kind, route, tmp_path):
    """A module is traced on both sides, and an exported program holds only one."""
    taken = BRANCHES[kind]
    model = Model(lambda m, x: x * 2 if taken(*x.shape) else x * 3)
    source = route(tmp_path, model, (rn(6, 4),), [{0: free(), 1: free()}])
    shapes = [[shape] for shape in itertools.product(range(2, 9), repeat=2)]
    expected = [each for each in shapes if route is exported or taken(*each[0])]
    assert accepted(source, model, shapes) == expected


def test_a_refusal_uses_the_models_own_names(tmp_path):
    model, n = Pair(lambda x, y: x.mean(0) + y.sum(0) / y.shape[0]), Dim("n", max=9)
    export(model, (rn(6, 2), rn(6, 2)), tmp_path / "m.pte", dynamic_shapes=({0: n}, {0: n}))
    words = (
        r"mask.shape\[0\] == image.shape\[0\], but mask.shape\[0\] is 5 and image.shape\[0\] is 3"
    )
    with runtime_shim.load(tmp_path / "m.pte") as program:
        for _ in range(2):
            with pytest.raises(InputError, match=words):
                program.run(mask=rn(5, 2), image=rn(3, 2))
        assert program.run(rn(1, 2), rn(1, 2))[0].shape == (2,)


@pytest.mark.parametrize(
    ("scale", "shift", "least", "sizes"),
    [(4, 0, 1, [4, 8, 12]), (4, 0, 2, [8, 12]), (3, 1, 1, [4, 7, 10]), (2, 0, 1, [2, 4, 6])],
)
def test_a_derived_dim_takes_exactly_its_sizes(scale, shift, least, sizes, tmp_path):
    model = Model(lambda m, x: x.sum(0) / x.shape[0])
    dim = scale * Dim("k", min=least, max=3) + shift
    path = exported(tmp_path, model, (rn(sizes[-1], 2),), [{0: dim}])
    ran = accepted(path, model, [[(size, 2)] for size in range(1, 15)])
    assert [shape[0] for (shape,) in ran] == sizes


def test_relations_that_tracing_found_by_itself(tmp_path):
    model = Model(lambda m, x, y: (x.flatten() + y) / y.shape[0])
    path = exported(tmp_path, model, (rn(2, 3), rn(6)), [{0: free(), 1: free()}, {0: free(64)}])
    shapes = [[(3, 4), (12,)], [(3, 4), (1,)], [(3, 4), (6,)], [(1, 5), (5,)]]
    assert accepted(path, model, shapes) == [shapes[0], shapes[3]]


def test_a_dynamic_integer_is_refused_at_export(tmp_path):
    with pytest.raises(ExportError, match="'inputs_1' is a dynamic integer"):
        exported(tmp_path, Model(lambda m, x, n: x + n), (rn(3), 5), [None, Dim.DYNAMIC])


def counted(m, x):
    m.calls.add_(1 if x.shape[0] > 1 else 2)
    return x + 1


@pytest.mark.parametrize(
    ("body", "is_alike"),
    [
        (lambda m, x: x * 2 if x.shape[0] > 1 else x * 3, False),
        (lambda m, x: x if x.shape[0] == 1 else x - x.mean(0), False),
        (counted, False),
        (lambda m, x: x.mean(0) if x.shape[0] > 1 else x[0], True),
    ],
)
def test_a_branch_for_size_one_gets_a_graph_only_if_it_differs(body, is_alike, tmp_path):
    model = Model(body, calls=torch.zeros(1))
    path = exported(tmp_path, model, (torch.zeros(4, 3),), [{0: free()}])
    assert model.calls == 0
    assert accepted(path, model, [[(1, 3)], [(2, 3)]]) == [[(1, 3)], [(2, 3)]]
    assert metadata(path).methods["forward"].variants == ([] if is_alike else ["forward#1"])


def test_torchs_questions_about_layout_refuse_nothing(tmp_path):
    model = Model(
        lambda m, x: m.pool(m.conv(x[..., :10])).flatten(2).transpose(1, 2).reshape(-1, 2),
        conv=nn.Conv2d(1, 2, 3, 2),
        pool=nn.MaxPool2d(2),
    )
    path = exported(tmp_path, model, (rn(2, 1, 20, 16),), [{0: free(), 2: free(30), 3: free(30)}])
    shapes = [[(1, 1, 5, 10)], [(3, 1, 6, 30)], [(1, 1, 30, 11)]]
    assert accepted(path, model, shapes) == shapes


def test_the_questions_of_a_reshape_leave_no_condition(tmp_path):
    model = Model(
        lambda m, x: m.head(m.conv(x).transpose(1, 2)),
        conv=nn.Conv1d(1, 4, 2, 2),
        head=nn.Linear(4, 3),
    )
    model.conv.register_forward_hook(lambda _, __, y: nn.functional.group_norm(y, 2))
    path = exported(tmp_path, model, (rn(2, 1, 12),), [{0: free(), 2: free(30)}])
    assert metadata(path).methods["forward"].conditions == []


def test_a_model_that_assumes_nothing_has_no_conditions(tmp_path):
    layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True)
    model = Model(lambda m, x: m.layer(x), layer=layer)
    path = exported(tmp_path, model, (rn(2, 5, 8),), [{0: free(), 1: free()}])
    assert metadata(path).methods["forward"].conditions == []


@pytest.mark.slow
def test_watching_the_branches_does_not_disturb_a_trace(tmp_path):
    """This one fails if the frames of the model's code are kept alive."""
    model, inputs = architectures.build("Detr")
    export(model, inputs, tmp_path / "m.pte", dynamic_shapes={name: {0: free()} for name in inputs})
    with runtime_shim.load(tmp_path / "m.pte") as program:
        first = {name: tensor[:1] for name, tensor in inputs.items()}
        assert_within(program.run(**first)[:1], model(**first).logits, 1e-4)


def test_the_stock_target_says_what_cpp_will_not_check(tmp_path):
    n = Dim("n", max=9)
    shapes, model = ({0: n}, {0: n}), Pair(torch.add).eval()
    report = export(
        model, (rn(6), rn(6)), tmp_path / "m.pte", dynamic_shapes=shapes, target="stock"
    )
    assert report.notes == (
        "C++ callers of forward must see to it that mask.shape[0] == image.shape[0]",
    )


@pytest.mark.parametrize(
    "text",
    [
        "open('x')",
        "s0_0.real",
        "x > 1",
        "[1] * 9",
        "'a' * 9",
        "1 << 99",
        "(",
        "-" * 9000 + "1",
        "\0",
    ],
)
def test_a_condition_is_only_arithmetic(text):
    with pytest.raises(ValueError):
        Condition(text)


@pytest.mark.parametrize(
    "text", ["9 ** 9 ** 9 > s0_0", "1 // (s0_0 - 3) > 0", "round(5, -10**9.5)"]
)
def test_a_condition_that_cannot_be_computed_does_not_hold(text):
    assert not Condition(text).holds({(0, 0): 3})


@pytest.mark.parametrize("dim", [7 * Dim("h", min=2, max=9), Dim("n", max=63), Dim.DYNAMIC(max=63)])
def test_a_dynamic_size_that_gets_pinned_is_an_error_that_names_the_line(dim, tmp_path):
    class Head(torch.nn.Module):
        def forward(self, x):
            return x + torch.ones(int(x.shape[0] // 7 * 7))

    line = Head.forward.__code__.co_firstlineno + 1
    with pytest.raises(ExportError, match=f"declared dynamic.* at test_size_conditions.py:{line}"):
        export(Head(), (torch.ones(21),), tmp_path / "m.pte", dynamic_shapes={"x": {0: dim}})


@pytest.mark.parametrize("count", [lambda h, w: int(h // 7 * 7) * w, lambda h, w: int(h * w)])
def test_so_is_a_size_that_only_a_condition_pins(count, tmp_path):
    model = Model(lambda m, x: x.sum() + torch.ones(count(*x.shape)))
    shapes = (({0: 7 * Dim("h", min=2, max=9), 1: Dim.DYNAMIC(max=9)},),)
    with pytest.raises(ExportError, match=r"declared dynamic.* at test_size_conditions\.py:"):
        export(model, (torch.ones(21, 5),), tmp_path / "m.pte", dynamic_shapes=shapes)
