"""Mutated buffers and inputs, within one method and between several."""

import copy

import pytest
import torch
from torch import nn

import runtime_shim
from serialization import ExportError, InputError
from tests.comparing import assert_within
from tests.export.checks import Model, check, open_pte
from vulkan_backend import export

rn = torch.randn


def delay(m, x):
    old = m.a.clone()
    m.a.copy_(x)
    return old


def swap(m, x):
    old = m.a.clone()
    m.a.copy_(m.b)
    m.b.copy_(old + x)
    return m.a * 2


def same_update(m, x):
    m.a.copy_(y := x + m.a - m.b)
    m.b.copy_(y)
    return y


def stored_twice(m, x):
    m.a.copy_(x)
    m.b.copy_(x)
    return m.a + m.b


def cast_and_broadcast(m, x):
    m.a.copy_(x[0] + m.b[1])
    m.b.copy_(x > 0)
    return m.a.sum(0) + m.b / 2


def assigned(m, x):
    m.a = m.a * 0.5 + x
    return m.a + 1


def part(m, x):
    m.a[1] = x[0]
    return m.a.sum(0)


def written_only(m, x):
    m.b.copy_(x)
    m.a.zero_()
    return x + 1


UPDATES = {
    "accumulate": lambda m, x: m.a.add_(x) * 2,
    "return the buffer": lambda m, x: m.a.add_(x),
    "delay line": delay,
    "swap": swap,
    "one value for two buffers": same_update,
    "one value for two buffers, and another result": stored_twice,
    "copies that cast and broadcast": cast_and_broadcast,
    "assignment": assigned,
    "part of a buffer": part,
    "never read": written_only,
}


@pytest.mark.parametrize("kind", UPDATES)
def test_buffers_live_on_the_gpu(kind, tmp_path):
    model = Model(UPDATES[kind], a=rn(2, 3), b=rn(2, 3))
    report = check(tmp_path, model, rn(2, 3), later=[(rn(2, 3),) for _ in range(3)])
    assert report.partitions == 1
    assert open_pte(report.path).methods["forward"].operators == []


@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16, torch.float16])
def test_buffer_dtypes(dtype, tmp_path):
    model = Model(lambda m, x: m.count.add_(1) * x, count=torch.tensor([3, 4], dtype=dtype))
    check(tmp_path, model, rn(2), later=[(rn(2),), (rn(2),)])


def test_a_buffer_that_a_cpu_operator_reads_and_writes(tmp_path):
    def body(m, x):
        y = m.a * x
        m.a.copy_(torch.lgamma(m.a) + 3)
        return y + torch.lgamma(m.a)

    model = Model(body, a=torch.rand(4) + 2)
    check(tmp_path, model, rn(4), later=[(rn(4),), (rn(4),)], cpu=["aten.lgamma.default"])


def test_a_buffer_that_the_gpu_cannot_hold_keeps_its_value_and_name(tmp_path):
    model = Model(lambda m, x: m.count.add_(1) * x, count=torch.tensor([3, 4], dtype=torch.int16))
    cpu = ["aten.add.Tensor", "aten.mul.Tensor"]
    report = check(tmp_path, model, rn(2), later=[(rn(2),)], cpu=cpu)
    values = open_pte(report.path).methods["forward"].values
    assert "count" in [getattr(value, "name", None) for value in values]


def test_a_mutated_input_is_not_an_output(tmp_path):
    report = check(tmp_path, Model(lambda m, x, y: x.mul_(2) + y), rn(3), rn(3))
    x = torch.ones(3).numpy()
    with runtime_shim.load(report.path) as program:
        program.run(x, rn(3))
    assert x.tolist() == [2, 2, 2]


def test_export_leaves_the_buffers_alone_and_reset_restores_them(tmp_path):
    start, x = rn(3), rn(3)
    model = Model(lambda m, x: m.a.add_(x) * 1, a=start.clone())
    export(model, (x,), tmp_path / "model.pte")
    assert torch.equal(model.a, start)
    with runtime_shim.load(tmp_path / "model.pte") as program:
        program.run(x)
        program.reset()
        assert_within(program.run(x), start + x)


def run_methods(folder, methods, order):
    path, x = folder / "model.pte", rn(3)
    export(methods, dict.fromkeys(methods, (x,)), path)
    eager = copy.deepcopy(methods)
    with runtime_shim.load(path) as program:
        for name in order:
            x = rn(3)
            assert_within(program.run(x, method=name), eager[name](x))


def test_methods_share_a_buffer_under_different_paths(tmp_path):
    def push(m, x):
        m.store.total.add_(x)
        return ()

    store = Model(None, total=rn(3))
    methods = {
        "push": Model(push, store=store),
        "scale": Model(lambda m, x: m.inner.total.mul_(x) + 1, inner=store),
        "peek": Model(lambda m, x: m.outer[0].total * 2, outer=nn.Sequential(store)),
    }
    run_methods(tmp_path, methods, ["peek", "push", "peek", "scale", "push", "peek"])


def test_methods_do_not_share_different_buffers_with_one_name(tmp_path):
    methods = {name: Model(lambda m, x: m.a.add_(x) * 1, a=torch.zeros(3)) for name in "pq"}
    run_methods(tmp_path, methods, "pqpq")


@pytest.mark.parametrize("twin", [lambda t: t, lambda t: t.view(2, 3)])
@pytest.mark.parametrize("written", ["a", "b"])
def test_one_buffer_under_two_names(twin, written, tmp_path):
    def body(m, x):
        getattr(m, written)[0].add_(x[0])
        return m.a * 2 + m.b

    total = rn(2, 3)
    check(tmp_path, Model(body, a=total, b=twin(total)), rn(2, 3), later=[(rn(2, 3),)])


@pytest.mark.parametrize("view", [lambda t: t[0], lambda t: t.t(), lambda t: t.view(torch.int32)])
def test_a_write_to_memory_that_another_buffer_views_is_refused(view, tmp_path):
    total, x, path = rn(3, 3), rn(3), tmp_path / "model.pte"
    with pytest.raises(ExportError, match=r"writes to 'a'.* shares memory with 'b'"):
        export(Model(lambda m, x: m.a.add_(x) + m.b, a=total, b=view(total)), (x,), path)
    methods = {
        "push": Model(lambda m, x: m.a.add_(x) * 1, a=total),
        "peek": Model(lambda m, x: m.a + x, a=view(total)),
    }
    with pytest.raises(ExportError, match=r"push writes to 'a'.* of peek"):
        export(methods, dict.fromkeys(methods, (x,)), path)


def test_views_that_share_no_element_are_separate_buffers(tmp_path):
    total = rn(3, 2)
    methods = {
        "push": Model(lambda m, x: m.a.add_(x) * 1, a=total[:, 0]),
        "peek": Model(lambda m, x: m.a + x, a=total[:, 1]),
    }
    run_methods(tmp_path, methods, ["push", "peek", "push"])


def test_a_changed_input_may_not_share_memory_with_another(tmp_path):
    model = Model(lambda m, x, y, z: x.add_(1) + y + z)
    report = check(tmp_path, model, rn(3), rn(3), rn(3))
    both = torch.zeros(6)
    with runtime_shim.load(report.path) as program:
        for other in both[:3], both[2:5].numpy():
            with pytest.raises(
                InputError, match=r"'inputs_0', which shares memory with .*'inputs_2'"
            ):
                program.run(both[:3], rn(3), other)
        assert not both.any()
        assert program.run(both[::2], both[1::2], both[1::2])[0].tolist() == [1, 1, 1]
