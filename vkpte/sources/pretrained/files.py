"""A checkpoint's files, in a folder or on the hub. A file that cannot be fetched is not absent."""

import json
import os
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors
from safetensors import SafetensorError, safe_open

from serialization.errors import FileError, InputError, first_line
from vkpte.files.file_kinds import mistaken_kind
from vulkan_backend.compat.quiet import quiet

MODEL_FILES = ("config.json", "*.index.json", "*.safetensors", "pytorch_model*.bin")
MEDIA_FILES = ("preprocessor_config.json", "processor_config.json")
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.*", "*.model"),
)
_VOCABULARIES = (
    *("vocab.txt", "vocab.json", "merges.txt"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
)
_FIRST_FILES = "config.json", "adapter_config.json", "modules.json"
"""A model, an adapter and a static embedding model each have one of these."""
_NAMED_TEMPLATES = "additional_chat_templates"


class HubError(FileError):
    """The hub did not say whether it has a file. No part of an export may go on without it."""


class CheckpointFiles:
    def __init__(self, source: str, revision: str | None) -> None:
        self.source, self._revision = source, revision
        self._is_local = os.path.isdir(source)
        self._found: dict[str, Path | None] = {}
        if self._is_local and revision is not None:
            raise InputError(f"{source} is a folder, and only a model on the hub has revisions")

    @cached_property
    def folder(self) -> Path:
        """For a model on the hub, the snapshot of the files that are downloaded so far."""
        if self._is_local:
            return Path(self.source)
        found = (self._download(name, self._revision) for name in _FIRST_FILES)
        if (config := next(filter(None, found), None)) is None:
            at = f" at the revision {self._revision!r}" if self._revision else ""
            offline = "; HF_HUB_OFFLINE is set" if hub.is_offline_mode() else ""
            raise FileError(
                f"{self.source}: no such folder here, and Hugging Face has no such model with a "
                f"config.json{at}{offline}"
            )
        return config.parent

    @property
    def commit(self) -> str | None:
        """Every file comes from this commit, even if its branch moves during the export."""
        return None if self._is_local else self.folder.name

    def get(self, name: str) -> Path | None:
        """One file, downloaded if need be. None if the checkpoint has no such file."""
        if self._is_local:
            return path if (path := self.folder / name).is_file() else None
        if name not in self._found:
            self._found[name] = self._download(name, self.commit)
        return self._found[name]

    def fetch(self, patterns: Iterable[str]) -> None:
        """Download before transformers does, which takes a failed download for an absent file."""
        for name in patterns:
            if "*" not in name:
                self.get(name)

    def fetch_tokenizer(self) -> None:
        self.fetch(
            TOKENIZER_FILES if self.get("tokenizer.json") else (*TOKENIZER_FILES, *_VOCABULARIES)
        )
        if not self.get("chat_template.jinja") or self._is_local or hub.is_offline_mode():
            return
        try:
            listed = list(hub.list_repo_tree(self.source, _NAMED_TEMPLATES, revision=self.commit))
        except Exception as error:  # The HTTP client's own errors come through too.
            if not _is_absence(error):
                raise self._failure(_NAMED_TEMPLATES, error) from error
        else:
            self.fetch(entry.path for entry in listed)

    def matching(self, patterns: Iterable[str]) -> list[Path]:
        return [path for pattern in patterns for path in sorted(self.folder.glob(pattern))]

    def damaged(self, patterns: Iterable[str]) -> str:
        """Names the first of these files that cannot be read, and why. Empty if all can."""
        for path in self.matching(patterns):
            if (kind := mistaken_kind(path)) and "torch" not in kind:
                return f"{path.name}: {kind}"
            try:
                if path.suffix == ".json":
                    # As transformers reads it, so that a byte order mark is found.
                    json.loads(path.read_text(encoding="utf-8"))
                elif path.suffix == ".safetensors":
                    safe_open(path, "numpy")
            except OSError as error:
                return f"{path.name}: cannot open: {error.strerror or error}"
            except ValueError as error:
                return f"{path.name} is not JSON in UTF-8 without a byte order mark: {error}"
            except SafetensorError as error:
                return f"{path.name} is damaged or cut short: {error}"
        return ""

    def raise_if_from_hub(self, error: Exception) -> None:
        """Raises HubError if a failed download is behind this error of transformers'."""
        kinds = errors.HfHubHTTPError, errors.LocalEntryNotFoundError
        if any(isinstance(cause, kinds) for cause in _causes(error)) and not _is_absence(error):
            raise self._failure("one of its files", error) from error

    def _download(self, name: str, revision: str | None) -> Path | None:
        try:
            known = hub.try_to_load_from_cache(self.source, name, revision=revision)
            if known is hub._CACHED_NO_EXIST and name != "config.json":
                return None
            with quiet(), hub.utils.disable_progress_bars():
                return Path(hub.hf_hub_download(self.source, name, revision=revision))
        except errors.HFValidationError:
            raise FileError(f"{self.source}: no such file or folder") from None
        except Exception as error:  # The HTTP client's own errors come through too.
            if _is_absence(error):
                return None
            raise self._failure(name, error) from error

    def _failure(self, name: str, error: Exception) -> HubError:
        source, causes = self.source, list(_causes(error))

        def caused_by(kind: type) -> bool:
            return any(isinstance(cause, kind) for cause in causes)

        log_in = "log in with `hf auth login`, or set HF_TOKEN"
        if caused_by(errors.GatedRepoError):
            page = f"{hub.constants.ENDPOINT}/{source}"
            return HubError(f"{source} is gated; ask for access at {page}, then {log_in}")
        if caused_by(errors.RepositoryNotFoundError):
            return HubError(
                f"{source}: no such folder here, and Hugging Face has no such model; if it is "
                f"private, {log_in}"
            )
        if caused_by(errors.RevisionNotFoundError):
            return HubError(
                f"{source} has no revision {self._revision!r}; give a branch, a tag or a commit"
            )
        return HubError(
            f"{source}: Hugging Face did not give {name}: {first_line(causes[-1])}; try again, or "
            "set HF_HUB_OFFLINE=1 to use only the files that are downloaded"
        )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _is_absence(error: Exception) -> bool:
    """A mirror may answer 404 without the hub's own error codes. Offline, the cache is all."""
    for cause in _causes(error):
        if isinstance(cause, errors.RepositoryNotFoundError | errors.RevisionNotFoundError):
            return False
        if isinstance(cause, errors.HfHubHTTPError):
            return cause.response.status_code == 404
    return hub.is_offline_mode()
