"""Inverses, solvers and Cholesky factors, on the GPU or in numpy."""

import pytest
import torch
from torch import linalg
from torch.export import Dim

import runtime_shim
from serialization import InputError
from tests.export.checks import Model, check, check_without_torch
from vulkan_backend import export

rn = torch.randn


def regular(*shape, dtype=torch.float32):
    return (rn(*shape, shape[-1], dtype=dtype) + 3 * shape[-1] ** 0.5 * torch.eye(shape[-1])).flip(
        -1
    )


def test_a_gaussian_process(tmp_path):
    def body(_, points, values):
        kernel = (-(points[:, :, None] - points[:, None]).square().sum(-1)).exp()
        factor = linalg.cholesky(kernel + torch.eye(points.shape[1]))
        whitened = linalg.solve_triangular(factor, kernel, upper=False)
        return kernel @ torch.cholesky_solve(values, factor), whitened.square().sum(1)

    dynamic = [{0: Dim("batch", max=4), 1: Dim("points", max=20)}] * 2
    later = [(rn(1, 20, 2), rn(1, 20, 1))]
    check(tmp_path, Model(body), rn(3, 5, 2), rn(3, 5, 1), later=later, dynamic=dynamic)


def test_each_form_of_solving(tmp_path):
    def body(_, a, b):
        return (
            *(linalg.solve(a, b[:, 0]), linalg.solve(a, b, left=False), *linalg.inv_ex(a)),
            *(*linalg.solve_ex(a[0], b.mT), *linalg.solve_ex(a[:1], b.mT)),
            linalg.solve_triangular(a / 9, b, upper=True, left=False, unitriangular=True),
        )

    check(tmp_path, Model(body), regular(2, 3), rn(2, 4, 3))


@pytest.mark.parametrize(("rows", "dtype"), [(3, torch.float64), (65, torch.float32)])
def test_float64_and_large_matrices_need_only_numpy(rows, dtype, tmp_path):
    model = Model(lambda _, a, b: (linalg.inv(a), linalg.cholesky(b)))
    a, tolerance = regular(2, rows, dtype=dtype), 1e-12 if rows == 3 else 1e-5
    report = check_without_torch(tmp_path, model, a, a @ a.mT, cpu=None, tolerance=tolerance)
    on_cpu = {call.operator for call in report.cpu_operators}
    assert on_cpu >= {"vkpte.solve.default", "vkpte.cholesky.default"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_matrix_that_torch_refuses_is_refused(dtype, tmp_path):
    def body(_, a, b, c, d):
        infos = linalg.inv_ex(d).info, linalg.cholesky_ex(d).info
        return linalg.inv(a), linalg.solve(b, a[:, 0]), linalg.cholesky(c), *infos

    good = torch.eye(3, dtype=dtype).repeat(2, 1, 1)
    bad = torch.stack([good[0], torch.tensor([[1, 2, 0], [2, 4, 0], [0, 0, 1]], dtype=dtype)])
    path = export(Model(body), (good, good, good, good), tmp_path / "m.pte").path
    with runtime_shim.load(path) as program:
        assert [info.tolist() for info in program.run(good, good, good, bad)[3:]] == [[0, 2]] * 2
        for inputs, words in [
            ((bad, good, good, good), "inv: the matrix is singular"),
            ((good, bad, good, good), "solve: the matrix is singular"),
            ((good, good, -good, good), "not positive-definite"),
            ((good, good, good * torch.nan, good), "not positive-definite"),
        ]:
            with pytest.raises(torch.linalg.LinAlgError):
                body(None, *inputs)
            with pytest.raises(InputError, match=words):
                program.run(*inputs)
