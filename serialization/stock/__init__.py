"""What ExecuTorch's C++ runtime runs, and where it is wrong."""
