"""PyInstaller's hooks. It finds this folder through the package's `pyinstaller40` entry point."""

from pathlib import Path


def hook_folders() -> list[str]:
    return [str(Path(__file__).parent)]
