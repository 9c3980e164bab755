"""All that export knows of ExecuTorch's C++ runtime. `target.py` is the entry point."""
