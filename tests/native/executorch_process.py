"""The wheel's runtime with our backend, for a process that imports nothing else of ours."""

import ctypes
import os
from pathlib import Path

_methods = {}


def start(library, log):
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    import executorch.runtime  # noqa: F401

    ctypes.CDLL(library)


def load(path, data=None):
    """Loads every method, and returns a handle for `run`."""
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(Path(path), data_path=data)
    methods = {name: program.load_method(name) for name in sorted(program.method_names)}
    _methods[id(program)] = program, methods
    return id(program)


def unload(handle):
    del _methods[handle]


def run(handle, inputs, method="forward"):
    import torch

    outputs = _methods[handle][1][method].execute([torch.from_numpy(each) for each in inputs])
    return [each.numpy() for each in outputs]


def run_channels_last(handle, image):
    import torch

    tensor = torch.from_numpy(image).contiguous(memory_format=torch.channels_last)
    _methods[handle][1]["forward"].execute([tensor])


def generate(path, tokenizer, prompts, count):
    """The greedy reply to each prompt, as a text of its own."""
    from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

    runner, replies = TextLLMRunner(str(path), str(tokenizer)), []
    config = GenerationConfig(echo=False, max_new_tokens=count, temperature=0.0)
    for prompt in prompts:
        runner.reset()
        runner.generate(prompt, config, (pieces := []).append)
        replies.append(pieces)
    return replies
