"""The operators that only files from ExecuTorch's own Vulkan exporter call."""
