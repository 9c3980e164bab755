"""Keeps a new .pte and its .ptd files out of sight until they are known to be good."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Sequence
from pathlib import Path

from serialization import VkpteError
from serialization.io.atomic import check_replaceable, copy_permissions, write_errors
from serialization.pte.file_set import remove_spares, spare_path


class Staging:
    """A file is staged under its own name, in a hidden folder beside the place where it belongs."""

    def __init__(self) -> None:
        self._folders: dict[Path, Path] = {}
        """From each hidden folder to the one that its files belong in."""

    def place(self, target: Path) -> Path:
        for folder, home in self._folders.items():
            if home.samefile(target.parent):
                return folder / target.name
        # Listed before it exists, so that an interrupt cannot come between the two.
        folder = target.with_name(f".vkpte-{secrets.token_hex(4)}.tmp")
        self._folders[folder] = target.parent
        with write_errors(target):
            folder.mkdir(0o700)
        return folder / target.name

    def target(self, staged: Path) -> Path:
        return self._folders[staged.parent] / staged.name

    def install(self, program: Path, data: Sequence[Path]) -> None:
        """Several files cannot be replaced in one step, so the old .ptd files first step aside.

        Until the new .pte is in place, the old one finds its weights by key in those spares, even
        if the process is killed. After any other failure they are put back.
        """
        spares = {target: spare_path(target) for target in map(self.target, data)}
        try:
            for staged in (*data, program):
                with write_errors(target := self.target(staged)):
                    check_replaceable(target)
                    if target.exists():
                        copy_permissions(target, staged)
                        if target in spares:
                            os.replace(target, spares[target])
                    os.replace(staged, target)
        finally:
            for staged, (target, spare) in zip(data, spares.items(), strict=True):
                with contextlib.suppress(OSError):
                    if not program.exists():
                        remove_spares(target)
                    elif os.path.lexists(spare):
                        os.replace(spare, target)
                    elif not staged.exists():
                        target.unlink()

    def __enter__(self) -> "Staging":
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        for folder in self._folders:
            shutil.rmtree(folder, ignore_errors=True)
        if isinstance(error, VkpteError):
            error.args = (self.in_users_terms(str(error)),)

    def in_users_terms(self, message: str) -> str:
        for folder in self._folders:
            message = message.replace(folder.name + os.sep, "")
        return message
