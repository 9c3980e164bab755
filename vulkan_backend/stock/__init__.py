"""Export for ExecuTorch's own C++ runtime, and the names that keep it from other files."""
