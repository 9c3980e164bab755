"""ExecuTorch's C++ runtime in another process, since it aborts on a file that it cannot load.

VKPTE_STOCK_RUNTIME names a shared library that registers the Vulkan backend with the runtime in
the executorch wheel. VKPTE_STOCK_ICD optionally names the Vulkan driver's manifest for it alone.
"""

import ctypes
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import ml_dtypes
import torch

LIBRARY = os.environ.get("VKPTE_STOCK_RUNTIME")


class Refused(Exception):
    """The runtime did not load the file."""


class Failed(Exception):
    """The runtime loaded the file, and then raised or crashed."""


class Oracle:
    def __init__(self):
        env = dict(os.environ)
        if icd := env.get("VKPTE_STOCK_ICD"):
            env["VK_ICD_FILENAMES"] = icd
        self.server = subprocess.Popen(
            [sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env
        )

    def run(self, path, calls, data=None, method="forward"):
        """The outputs of each call, made in order on one loaded program."""
        dense = [[torch.as_tensor(x).contiguous() for x in inputs] for inputs in calls]
        return self._ask("_answer", str(path), data and str(data), method, dense)

    def generate(self, path, tokenizer, prompt, count):
        """The text of each token that the wheel's LLM runner writes greedily."""
        return self._ask("_generate", str(path), str(tokenizer), prompt, count)

    def _ask(self, *request):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "request").write_bytes(pickle.dumps(request))
            self.server.stdin.write(f"{folder}\n".encode())
            self.server.stdin.flush()
            status = self.server.stdout.readline().decode().strip()
            assert status, "the oracle's server has ended"
            if status == "0":
                return pickle.loads((folder / "outputs").read_bytes())
            log = (folder / "log").read_text(errors="replace")[-1500:]
            raise (Failed if (folder / "loaded").exists() else Refused)(f"status {status}: {log}")

    def close(self):
        self.server.communicate()


def _answer(folder, path, data, method, calls):
    from executorch.runtime import Runtime

    def as_array(tensor):
        if tensor.dtype == torch.bfloat16:
            return tensor.float().numpy().astype(ml_dtypes.bfloat16)
        return tensor.numpy().copy()

    program = Runtime.get().load_program(path, data_path=data)
    loaded = program.load_method(method)
    (folder / "loaded").touch()
    return [[as_array(t) for t in loaded.execute(inputs)] for inputs in calls]


def _generate(folder, path, tokenizer, prompt, count):
    from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

    runner, pieces = TextLLMRunner(path, tokenizer), []
    (folder / "loaded").touch()
    config = GenerationConfig(echo=False, max_new_tokens=count, temperature=0.0)
    runner.generate(prompt, config, pieces.append)
    return pieces


def _serve():
    """Importing takes seconds, so it is done once, and each request gets a forked copy."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    import executorch.runtime  # noqa: F401

    ctypes.CDLL(LIBRARY)
    for line in sys.stdin:
        folder = Path(line.strip())
        if (child := os.fork()) == 0:
            try:
                with open(folder / "log", "w") as log:
                    os.dup2(log.fileno(), 1)
                    os.dup2(log.fileno(), 2)
                name, *request = pickle.loads((folder / "request").read_bytes())
                outputs = globals()[name](folder, *request)
                (folder / "outputs").write_bytes(pickle.dumps(outputs))
                os._exit(0)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        print(os.waitpid(child, 0)[1], file=replies, flush=True)


if __name__ == "__main__":
    _serve()
