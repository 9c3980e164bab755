"""Weights that are exported as replaceable, and `Program.bind`."""

import copy

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from serialization import ExportError, FileError, FormatError, InputError
from serialization.dtypes import ScalarType, TensorLayout
from serialization.pte.ptd import write_ptd
from serialization.segments import Entry
from tests import harness
from tests.comparing import assert_within
from tests.export.checks import Model
from vulkan_backend import export

X = torch.randn(2, 4, 5, 5, generator=torch.Generator().manual_seed(0))


def network(seed):
    """`twin` has the bytes of `head`, and export would fold `norm` and `gain`."""
    torch.manual_seed(seed)
    head, norm = nn.Linear(200, 40), nn.BatchNorm2d(8)
    norm.running_mean.normal_()

    def forward(m, x):
        x = m.norm(m.conv(x)).flatten(1) * m.gain.exp()
        return m.head(x) + m.twin(x).sin()

    parts = {"conv": nn.Conv2d(4, 8, 1), "norm": norm, "gain": nn.Parameter(torch.randn(200) / 9)}
    return Model(forward, **parts, head=head, twin=copy.deepcopy(head)).eval().requires_grad_(False)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    patterns = ["head.*", "norm.running_mean", "gain", "conv.weight"]
    file = tmp_path_factory.mktemp("replaceable") / "m.pte"
    return export(network(0), (X,), file, replaceable=patterns).path


def tuned(names):
    """Other values for these weights, and the model's answer with them."""
    model, values = network(0), {name: network(1).state_dict()[name] for name in names}
    model.load_state_dict(values, strict=False)
    return values, model(X)


@pytest.mark.parametrize(("device", "budget"), [("native", None), ("discrete", 200_000)])
def test_bound_weights_take_effect_in_one_program_alone(path, device, budget):
    force = harness.DEVICES[device]
    with harness.load(path, force, memory_budget=budget) as one, harness.load(path, force) as other:
        assert str(one.replaceable["head.weight"]) == "float32[40, 200]"
        values, expected = tuned(one.replaceable)
        for program in one, other:
            assert_within(program.run(X), network(0)(X), 1e-5)
        before = one.stats
        one.bind(values)
        values["gain"].zero_()
        assert_within(one.run(X), expected, 1e-5)
        assert (one.stats.weight_bytes_read, one.stats.recordings) == (
            before.weight_bytes_read,
            before.recordings,
        )
        assert_within(other.run(X), network(0)(X), 1e-5)
        one.bind(dict.fromkeys(values))
        assert_within(one.run(X), network(0)(X), 1e-5)


def test_from_files_before_the_first_run(path, tmp_path):
    values, expected = tuned(["head.weight", "gain"])
    save_file(values, tmp_path / "w.safetensors")
    with open(tmp_path / "w.ptd", "wb") as file:
        by_column = values["head.weight"].t().contiguous().numpy().tobytes()
        gain = values["gain"].numpy().tobytes()
        layouts = [
            TensorLayout(ScalarType.float32, *x) for x in [((40, 200), (1, 0)), ((200,), (0,))]
        ]
        write_ptd(file, map(Entry.of, values, [by_column, gain], layouts))
    for name in "w.safetensors", "w.ptd":
        with harness.load(path) as program:
            program.bind(tmp_path / name)
            assert_within(program.run(X), expected, 1e-5)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"twin.weight": np.zeros((40, 200))}, "'twin.weight' is not replaceable.*head.weight"),
        ({"head.bias": np.zeros(41)}, r"'head.bias' has the shape \[40\], and not \[41\]"),
        ({"head.bias": np.zeros(40, int)}, "holds float32, and not int64"),
        ({"head.bias": np.full(40, 1e300)}, "a value does not fit"),
        ({"head.bias": [[1], [2, 3]]}, "'head.bias' is not an array"),
    ],
)
def test_a_failed_bind_changes_nothing(path, bad, message):
    with harness.load(path) as program:
        with pytest.raises(InputError, match=message):
            program.bind({"gain": np.ones(200), **bad})
        assert_within(program.run(X), network(0)(X), 1e-5)
        assert not program.binds


def test_files_that_cannot_be_bound(path, tmp_path):
    (tmp_path / "cut.safetensors").write_bytes(b"\xff" * 40)
    keyed = export(network(0), (X,), tmp_path / "m.pte", weights=tmp_path / "m.ptd")
    with harness.load(path) as program, harness.load(keyed.path) as plain:
        for name, error, message in [
            ("cut.safetensors", FormatError, "no readable .safetensors"),
            ("absent.safetensors", FileError, "absent"),
            ("m.ptd", InputError, "has no shape for"),
        ]:
            with pytest.raises(error, match=message):
                program.bind(tmp_path / name)
        with pytest.raises(InputError, match="has no replaceable weight"):
            plain.bind({"gain": np.ones(200)})


def test_quantising_leaves_a_replaceable_weight_without_a_complaint(tmp_path):
    model = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256)).eval()
    options = {"replaceable": ["1.weight"], "quantize": "int8"}
    report = export(model, (torch.ones(1, 256),), tmp_path / "m.pte", **options)
    assert report.notes == () and report.weight_bytes > 1.2 * model[1].weight.nbytes


@pytest.mark.parametrize("options", [{"quantize": "int4"}, {"precision": "fp16"}])
def test_a_tied_16_bit_weight_keeps_its_own_type(options, tmp_path):
    table = nn.Embedding(600, 32, dtype=torch.bfloat16).requires_grad_(False)
    head = nn.Linear(32, 600, bias=False)
    head.weight = table.weight

    def forward(m, ids):
        x = nn.functional.embedding(ids, m.table.weight.float())
        return nn.functional.linear(x, m.head.weight.float())

    model, ids = Model(forward, table=table, head=head).eval(), torch.tensor([3, 599])
    report = export(model, (ids,), tmp_path / "m.pte", replaceable=["head.weight"], **options)
    with harness.load(report.path) as program:
        assert program.replaceable.keys() == {"head.weight", "table.weight"}
        program.bind({"table.weight": table.weight.normal_()})
        assert_within(program.run(ids), model(ids), 2e-3)
        assert program.stats.weight_bytes < 1.1 * table.weight.nbytes
        with pytest.raises(InputError, match="is tied to"):
            program.bind({"table.weight": table.weight, "head.weight": -table.weight})


@pytest.mark.parametrize(
    ("forward", "options", "error", "message"),
    [
        (torch.add, {"replaceable": ["weigth0"]}, InputError, "no weight; some are .'weight0'"),
        (torch.add, {"replaceable": "weight0"}, InputError, "a list of patterns"),
        (torch.add, {"replaceable": {"w": X}}, InputError, "not one of the model's tensors"),
        (torch.add, {"target": "stock"}, InputError, "cannot replace weights"),
        (lambda x, w: w.add_(x) + 1, {}, InputError, "the model writes to it"),
        (lambda x, w: torch.nextafter(x, w), {}, ExportError, "nextafter.* on the CPU"),
    ],
)
def test_what_export_refuses(forward, options, error, message, tmp_path):
    model, options = harness.Function(forward, [torch.ones(3)]), {"replaceable": ["*"]} | options
    with pytest.raises(error, match=message):
        export(model, (torch.ones(3),), tmp_path / "m.pte", **options)


@pytest.mark.parametrize("pattern", ["0.weight", "2.weight", "*"])
def test_a_weight_with_a_tied_view_cannot_be_replaceable(pattern, tmp_path):
    model = nn.Sequential(nn.Linear(8, 3, bias=False), nn.ReLU(), nn.Linear(3, 8, bias=False))
    model[2].weight = nn.Parameter(model[0].weight.detach().t())
    with pytest.raises(ExportError, match="is another view of its memory"):
        export(model.eval(), (torch.ones(2, 8),), tmp_path / "m.pte", replaceable=[pattern])
