"""What a warm call of a one-operator model costs beyond the driver's own submit and wait."""

import statistics
import tempfile
import timeit
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import runtime_shim
import vulkan_backend
from runtime_shim.player.device.native import vk


def main() -> None:
    x = np.ones(8, np.float32)
    with tempfile.TemporaryDirectory() as folder:
        report = vulkan_backend.export(torch.nn.ReLU(), (torch.ones(8),), Path(folder, "m.pte"))
        program = runtime_shim.load(report.path)
    program.run(x)

    # The same command buffer, through the driver's C functions alone.
    with program.internals() as internals:
        queue = internals.engine.device.queue
    with mock.patch.object(queue, "submit", wraps=queue.submit) as submit:
        program.run(x)
    buffers = vk.ffi.new("VkCommandBuffer[]", submit.call_args.args[0])
    info = vk.ffi.new("VkSubmitInfo*")
    info.sType = vk.VK_STRUCTURE_TYPE_SUBMIT_INFO
    info.commandBufferCount, info.pCommandBuffers = len(buffers), buffers
    handle = vk.vkGetDeviceQueue(queue.device, internals.engine.device.physical.queue_family, 0)
    fences = vk.ffi.new("VkFence[]", [vk.vkCreateFence(queue.device, vk.VkFenceCreateInfo(), None)])

    def bare() -> None:
        vk.lib.vkResetFences(queue.device, 1, fences)
        vk.lib.vkQueueSubmit(handle, 1, info, fences[0])
        vk.lib.vkWaitForFences(queue.device, 1, fences, 1, 10**9)

    calls = (lambda: program.run(x), bare)
    turns = [[timeit.timeit(call, number=200) / 200 * 1e6 for call in calls] for _ in range(25)]
    whole, driver = (statistics.median(times) for times in zip(*turns, strict=True))
    vk.vkDestroyFence(queue.device, fences[0], None)
    print(
        f"run(): {whole:.0f} µs; the driver alone: {driver:.0f} µs; ours: {whole - driver:.0f} µs"
    )


if __name__ == "__main__":
    main()
