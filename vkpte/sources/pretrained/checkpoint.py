"""`Checkpoint`: the configuration, model, tokenizer and preprocessors of one name or folder."""

import contextlib
import inspect
import json
import os
import sys
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from serialization.errors import FileError, first_line
from vkpte.sources.paging import converting_on_disk
from vkpte.sources.pretrained.files import (
    MEDIA_FILES,
    MODEL_FILES,
    TOKENIZER_FILES,
    CheckpointFiles,
    HubError,
)
from vkpte.sources.pretrained.fit import LoadedModel
from vkpte.sources.pretrained.marian import as_fast
from vulkan_backend.compat.quiet import quiet

_TOWERS = {"vis": "vision", "image": "vision", "audio": "audio", "speech": "audio"}
"""A word in the name of a part of a configuration, and the tower that the part describes."""


def names_a_file(source: str) -> bool:
    """Whether the source is a .pt2 or another file, and so no checkpoint."""
    return os.path.isfile(source) or (source.endswith(".pt2") and not os.path.isdir(source))


def towers_left_out(config: Any) -> list[str]:
    """The note for a file that has only the text half of this model, if there is another half."""
    parts = [name for name in config.sub_configs if getattr(config, name, None) is not None]
    towers = {_TOWERS[word]: None for word in _TOWERS for name in parts if word in name}
    if not towers:
        return []
    return [f"the file takes only text, and leaves out the model's {' and '.join(towers)} tower"]


class Checkpoint:
    """Nothing is read until it is asked for, and the checkpoint's own code is never run.

    Args:
        revision: a branch, a tag or a commit of a model on the hub.
        spill_folder: keep the weights that loading converts in temporary files there.
    """

    def __init__(
        self, name: str, revision: str | None = None, spill_folder: Path | None = None
    ) -> None:
        self.name, self._spill_folder = name, spill_folder
        self.files = CheckpointFiles(name, revision)
        self.notes: list[str] = []
        """What the user should know of the parts that are loaded so far."""

    def __str__(self) -> str:
        return self.name

    def take_notes(self) -> list[str]:
        notes, self.notes = self.notes, []
        return notes

    @cached_property
    def config(self) -> Any:
        with self._loading() as transformers:
            config = self._from_pretrained(transformers.AutoConfig)
            self._require_known_quantisation(config)
        return config

    @cached_property
    def causal_class(self) -> Any:
        """The class that generates from text alone, or None if the model is not of that kind."""
        config, named = self.config, self._named_class
        with self._loading() as transformers:
            causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
        if causal and causal.__name__ in (config.architectures or ()):
            return transformers.AutoModelForCausalLM
        if config.is_encoder_decoder or not (named and named.can_generate() and config.sub_configs):
            return None
        # A multimodal model. transformers has a class for the text half of some, and the others
        # take text alone as they are.
        if causal:
            return transformers.AutoModelForCausalLM
        return named if named.main_input_name == "input_ids" else None

    @property
    def is_seq2seq(self) -> bool:
        """Whether it is an encoder-decoder with a head that generates."""
        named = self._named_class
        return bool(self.config.is_encoder_decoder and named and named.can_generate())

    def causal_model(self) -> Any:
        """The model that generates, in the checkpoint's own dtype."""
        generation = self.generation_config()
        with self._loading() as transformers:
            kind = self.causal_class or transformers.AutoModelForCausalLM
            loaded = self._load(kind, dtype="auto", generation_config=generation)
        loaded.refuse(loaded.missing)
        # The weights of the towers are unused on purpose, and have their own note.
        if not towers_left_out(self.config):
            self.notes += loaded.notes()
        return loaded.model

    def model_with_head(self, headless_will_do: bool = False) -> LoadedModel:
        """The model in float32 and without a cache, with the head that the checkpoint holds.

        Args:
            headless_will_do: take the base model if the named head lacks weights.
        """
        named, names = self._named_class, self.config.architectures or []
        with self._loading() as transformers:
            loaded = self._load(named or transformers.AutoModel)
            if headless_will_do and loaded.missing and named:
                loaded = self._load(transformers.AutoModel)
            # A pre-training head computes a loss, which is of no use for inference.
            if named is None and not any(name.endswith("ForPreTraining") for name in names):
                loaded = self._with_fitting_head(loaded)
                if names:
                    self.notes.append(
                        f"{self}: transformers has no architecture {names[0]!r}, so it is loaded "
                        f"as a {type(loaded.model).__name__}"
                    )
            kind = type(loaded.model)
            can_omit = "add_pooling_layer" in inspect.signature(kind.__init__).parameters
            if can_omit and any(name.startswith("pooler.") for name in loaded.missing):
                loaded = self._load(kind, add_pooling_layer=False)
                self.notes.append(
                    f"{self} has no weights for a pooler, so there is no pooler_output"
                )
        for module in loaded.model.modules():
            if getattr(getattr(module, "config", None), "use_cache", False):
                module.config.use_cache = False
        self.notes += loaded.notes()
        return loaded

    def generation_config(self) -> Any:
        """None if there is no such file. transformers would pass over one that it cannot parse."""
        if (path := self.files.get("generation_config.json")) is None:
            return None
        with self._loading() as transformers:
            try:
                return transformers.GenerationConfig(**json.loads(path.read_text("utf-8-sig")))
            except (OSError, ValueError, TypeError) as error:
                raise FileError(f"{path}: cannot read it: {first_line(error)}") from None

    def tokenizer(self) -> Any:
        """None if the checkpoint has none that loads. Damage is an error."""
        self.files.fetch_tokenizer()
        tokenizer = self._preprocessor("AutoTokenizer", "tokenizer", TOKENIZER_FILES)
        # Given no files, transformers makes a tokenizer that knows only its special tokens.
        if tokenizer is None or len(tokenizer) <= len(tokenizer.added_tokens_decoder):
            return None
        return tokenizer

    def generation_tokenizer(self) -> Any:
        """The tokenizer with its chat template, or None unless the `tokenizers` library runs it."""
        tokenizer = as_fast(self.tokenizer())
        # A multimodal model may keep its template with its processor.
        if (
            tokenizer
            and not tokenizer.chat_template
            and (path := self.files.get("chat_template.json"))
        ):
            with self._loading():
                tokenizer.chat_template = json.loads(path.read_text("utf-8-sig"))["chat_template"]
        return tokenizer

    def image_processor(self) -> Any:
        return self._preprocessor("AutoImageProcessor", "image processor", MEDIA_FILES)

    def feature_extractor(self) -> Any:
        return self._preprocessor("AutoFeatureExtractor", "feature extractor", MEDIA_FILES)

    @cached_property
    def _named_class(self) -> Any:
        """The first of its architectures that transformers has and that is for inference."""
        names = [n for n in self.config.architectures or () if not n.endswith("ForPreTraining")]
        with self._loading() as transformers:
            return next(filter(None, (getattr(transformers, name, None) for name in names)), None)

    def _require_known_quantisation(self, config: Any) -> None:
        """transformers would load the codes of an unknown method as if they were the weights."""
        for part in config, config.get_text_config(decoder=True):
            if not (settings := getattr(part, "quantization_config", None)):
                continue
            from transformers.quantizers import AutoHfQuantizer

            if not AutoHfQuantizer.supports_quant_method(settings):
                raise FileError(
                    f"{self}: its weights are quantised with the quant_method "
                    f"{settings.get('quant_method')!r}, which transformers cannot decode; export "
                    "the unquantised model, with --quantize for a small file"
                )

    def _preprocessor(self, auto_class: str, kind: str, files: Iterable[str]) -> Any:
        self.files.fetch(files)
        try:
            with self._loading() as transformers:
                part = self._from_pretrained(getattr(transformers, auto_class))
        except HubError:
            raise
        except FileError as error:
            if problem := self.files.damaged(files):
                raise FileError(f"{self}: cannot load its {kind}: {problem}") from error
            # It may need another library or the checkpoint's own code. The model is still of use.
            if self.files.matching(files):
                self.notes.append(
                    f"{self}: cannot load the {kind}: {first_line(error.__cause__ or error)}"
                )
            return None
        # timm describes its images in config.json, and not in a file of their own.
        is_timm = getattr(self.config, "pretrained_cfg", None)
        return part if self.files.matching(files) or is_timm else None

    def _with_fitting_head(self, base: LoadedModel) -> LoadedModel:
        """The one class of the base model's family that takes exactly the checkpoint's weights."""
        family = sys.modules[type(base.model).__module__]
        names = [name for name in getattr(family, "__all__", ()) if "For" in name or "Head" in name]
        fitting = []
        for name in (name for name in names if base.unused and not name.endswith("ForPreTraining")):
            try:
                loaded = self._load(getattr(family, name))
            except MemoryError:
                raise
            except Exception:  # This head needs other shapes, or another configuration.
                continue
            if not (loaded.missing or loaded.unused):
                fitting.append(type(loaded.model))
        if len(fitting) > 1:
            self.notes.append(
                f"{self}: its weights suit {' and '.join(head.__name__ for head in fitting)}, so "
                'no head is exported; name one under "architectures" in config.json'
            )
        return self._load(fitting[0]) if len(fitting) == 1 else base

    def _load(self, kind: Any, dtype: Any = torch.float32, **options: Any) -> LoadedModel:
        """A weight of the wrong shape is listed and not raised, so that `LoadedModel` names it."""
        with converting_on_disk(self._spill_folder):
            model, info = self._from_pretrained(
                kind, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True, **options
            )
        return LoadedModel(self.name, model.eval().requires_grad_(False), info)

    def _from_pretrained(self, kind: Any, **options: Any) -> Any:
        commit = self.files.commit
        options |= {"revision": commit} if commit else {}
        return kind.from_pretrained(self.name, trust_remote_code=False, **options)

    @contextlib.contextmanager
    def _loading(self) -> Iterator[Any]:
        """Gives transformers, silenced, and turns its failures into one line."""
        with quiet():
            import transformers  # Slow, and a .pt2 file does without it.

            had_bars = transformers.logging.is_progress_bar_enabled()
            transformers.logging.disable_progress_bar()
            try:
                yield transformers
            except (MemoryError, FileError):
                raise
            except Exception as error:
                self.files.raise_if_from_hub(error)
                raise FileError(f"{self}: cannot load the model: {self._cause(error)}") from error
            finally:
                if had_bars:
                    transformers.logging.enable_progress_bar()

    def _cause(self, error: Exception) -> str:
        """transformers' own errors seldom say which file is at fault."""
        said, files = first_line(error), self.files
        if isinstance(error, ImportError):
            return " ".join(str(error).split()).partition(" Please note")[0]
        if not files.matching(["config.json"]):
            inner = files.matching(["*/config.json", "snapshots/*/config.json"])
            return "the folder has no config.json" + (f"; try {inner[0].parent}" if inner else "")
        problem = files.damaged((*MODEL_FILES, *TOKENIZER_FILES, *MEDIA_FILES))
        # The damaged file may not be the one that failed, so the library's words stay.
        return problem if said in problem else f"{problem} ({said})" if problem else said
