"""Run the file from export_model.py, without torch.

`vkpte --operators examples/operators/run_model.py run loudness.pte ...` uses these kernels too.
"""

import numpy as np

import runtime_shim


def snake_work(x: tuple[int, ...], alpha: tuple[int, ...]) -> runtime_shim.ShaderWork:
    return runtime_shim.ShaderWork(x, channels=alpha[0], steps=x[-1])


def percentile(x: np.ndarray, share: float) -> np.ndarray:
    return np.quantile(x, share, axis=-1)


runtime_shim.register_shader("example::snake", "snake.shader", snake_work)
runtime_shim.register_function("example::percentile", percentile)

if __name__ == "__main__":
    saved = np.load("loudness.npz")
    with runtime_shim.load("loudness.pte") as program:
        (got,) = program.run(saved["sound"])
    np.testing.assert_allclose(got, saved["expected"], atol=1e-3)
    print(f"{np.abs(got - saved['expected']).max():.1e} from PyTorch's answer")
