"""The player in C, as source. `python -m runtime_shim.native` prints the folder to give CMake."""

from pathlib import Path

FOLDER = Path(__file__).parent
