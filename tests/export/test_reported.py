"""Kinds of fault that users of other Vulkan backends have reported. All run wholly on the GPU."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from tests.export.checks import Model, check, weight

rn = torch.randn


def integers(limit, *shape, dtype=torch.int64):
    return torch.randint(-limit, limit, shape, dtype=dtype)


def test_saturating_activations_give_no_nan(tmp_path):
    model = Model(lambda m, x: (F.gelu(x), F.gelu(x, approximate="tanh"), (5 * x).tanh()))
    check(tmp_path, model, torch.linspace(-70, 70, 301).view(7, 43))


def test_softmax_of_short_and_very_negative_rows(tmp_path):
    model = Model(lambda m, x: (x.softmax(-1), x[..., :3].softmax(-1), x.log_softmax(1)))
    check(tmp_path, model, rn(3, 5, 11) - 350)


@pytest.mark.parametrize("kernel", [1, 2, 7])
def test_depthwise_kernels_of_any_size(kernel, tmp_path):
    check(tmp_path, nn.Conv2d(5, 5, kernel, padding=kernel // 2, groups=5), rn(1, 5, 8, 13))


def test_alpha_survives_broadcasting(tmp_path):
    model = Model(lambda m, x, y: (x.sub(y, alpha=1.5), y.add(x, alpha=-4)))
    check(tmp_path, model, rn(3, 7, 5), rn(1, 7, 1))


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 2e-3)])
def test_rms_norm_of_values_whose_squares_overflow_half(precision, tolerance, tmp_path):
    model = Model(lambda m, x: x * (x.pow(2).mean(-1, True) + 1e-6).rsqrt() * m.g, g=weight(20))
    check(tmp_path, model, rn(2, 3, 20) * 1000, precision=precision, tolerance=tolerance)


def test_a_tall_linear_repeats_itself(tmp_path):
    x = rn(1, 1050, 128)
    check(tmp_path, nn.Linear(128, 320), x, later=[(x,)] * 6)


def test_tensors_that_share_memory_are_separated_by_barriers(tmp_path):
    def body(m, x):
        for block in m.blocks:
            x = block(x).relu() + x
        return x

    model = Model(body, blocks=nn.ModuleList(nn.Conv2d(8, 8, 3, padding=1) for _ in range(7)))
    first, second = rn(1, 8, 18, 18), rn(1, 8, 18, 18)
    check(tmp_path, model, first, later=[(second,), (first,), (first,)])


def test_embedding_rows_past_texture_limits(tmp_path):
    rows = torch.tensor([[0, 2047, 2048, 16383, 16384, 16385, 17999]])
    check(tmp_path, nn.Embedding(18000, 3), rows, tolerance=0)


def test_floor_division_of_floats_by_integers(tmp_path):
    model = Model(lambda m, x, y: x.div(y, rounding_mode="floor"))
    check(tmp_path, model, integers(50, 3, 4) + 0.5, torch.tensor([[2, -3, 5, -7]] * 3))


def test_int64_at_the_boundary(tmp_path):
    check(tmp_path, Model(lambda m, x, y: x * y - y), integers(999, 5, 3), integers(999, 5, 3))


def test_abs_and_full_on_integers(tmp_path):
    model = Model(lambda m, x: x.abs().minimum(torch.full_like(x, 7)))
    check(tmp_path, model, integers(15, 3, 7, dtype=torch.int32))


def test_casts_to_bool_and_to_int(tmp_path):
    model = Model(lambda m, x, y: (x.where(y.bool(), -x), (7 * x).int()))
    check(tmp_path, model, rn(4, 5), integers(2, 4, 5) * 256)


def test_an_inverted_mask(tmp_path):
    check(
        tmp_path, Model(lambda m, x, y: x.where((x < y).logical_not(), 3 * y)), rn(3, 7), rn(3, 7)
    )


@pytest.mark.parametrize(("padding", "stride"), [("valid", 4), ("same", 1)])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_convolution_padding_given_as_a_word(padding, stride, tmp_path):
    check(tmp_path, nn.Conv2d(3, 9, 4, stride, padding), rn(1, 3, 16, 8))


@pytest.mark.parametrize("mode", ["replicate", "reflect"])
def test_edge_padding(mode, tmp_path):
    check(tmp_path, Model(lambda m, x: F.pad(x, (3, 1, 0, 2), mode)), rn(1, 3, 4, 7), tolerance=0)


def test_an_operand_with_no_elements(tmp_path):
    check(tmp_path, Model(lambda m, x, y: torch.cat([x + 1, 2 * y])), rn(0, 3), rn(4, 3))


def test_repeated_fan_out(tmp_path):
    def body(m, x):
        for _ in range(30):
            x = 0.6 * x + 0.2 * x.abs() - 0.02 * x * x
        return x

    assert check(tmp_path, Model(body), rn(3, 2, 7)).partitions == 1


def test_a_weight_with_two_users(tmp_path):
    table = nn.Embedding(41, 10)
    model = Model(lambda m, x: F.linear(m.table(x), m.table.weight), table=table)
    check(tmp_path, model, torch.randint(41, (3, 4)))


def test_equal_bytes_in_other_shapes_and_dtypes(tmp_path):
    def body(m, x, y):
        return F.linear(F.linear(x, m.wide), m.tall, m.floats), x.flatten() * m.flat, y + m.ints

    flat, zeros = rn(15), torch.zeros(5)
    shapes = {"wide": flat.view(3, 5).clone(), "tall": flat.view(5, 3).clone(), "flat": flat}
    model = Model(body, floats=zeros, ints=zeros.int(), **shapes)
    report = check(tmp_path, model, rn(3, 5), integers(9, 5, dtype=torch.int32))
    assert report.weight_bytes == flat.nbytes + zeros.nbytes


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 2e-3)])
def test_a_mask_value_past_the_half_range(precision, tolerance, tmp_path):
    model = Model(lambda m, x, y: (y * m.low + x).softmax(-1), low=torch.full((6,), -1e6))
    inputs = rn(6, 6), torch.ones(6, 6).triu(1)
    check(tmp_path, model, *inputs, precision=precision, tolerance=tolerance)


def test_many_weights(tmp_path):
    blocks = [nn.Sequential(nn.Linear(128, 128), nn.Tanh()) for _ in range(14)]
    check(tmp_path, nn.Sequential(*blocks), rn(2, 128))


def test_int8_codes_with_group_scales(tmp_path):
    def body(m, x):
        return F.linear(x, (m.codes.unflatten(1, (3, 8)) * m.scales).flatten(1))

    model = Model(body, codes=integers(128, 9, 24, dtype=torch.int8), scales=rn(9, 3, 1) / 99)
    check(tmp_path, model, rn(65, 24))


def test_lookups_follow_a_dynamic_size(tmp_path):
    def body(m, x):
        return m.table(x).index_select(2, m.columns).mean(1, keepdim=True)

    model = Model(body, table=nn.Embedding(25, 6), columns=torch.tensor([5, 1, 1, 0]))
    first, *later = [(torch.randint(25, (1, n)),) for n in (12, 3, 33, 2)]
    check(tmp_path, model, *first, later=later, dynamic=[{1: Dim("n", max=33)}])


def test_a_size_is_used_long_after_its_tensor(tmp_path):
    def body(m, x):
        totals = (x + 1).reshape(x.shape[0] * 4).cumsum(0)
        return totals.reshape(x.shape[0], 2, 2) * 3, totals - 1

    later = [(rn(n, 4),) for n in (11, 2, 6)]
    check(tmp_path, Model(body), rn(3, 4), later=later, dynamic=[{0: Dim("n", max=11)}])


def test_a_streaming_convolution_keeps_its_window(tmp_path):
    def body(m, x):
        window = torch.cat([m.past, x], 2)
        m.past.copy_(window[:, :, 1:])
        return m.conv(window)

    model = Model(body, conv=nn.Conv1d(3, 3, 4, groups=3), past=torch.zeros(1, 3, 3))
    check(tmp_path, model, rn(1, 3, 1), later=[(rn(1, 3, 1),) for _ in range(5)])
