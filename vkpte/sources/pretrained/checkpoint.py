"""`Checkpoint`: the configuration, model, tokenizer and preprocessors of one name or folder."""

import contextlib
import copy
import inspect
import json
import os
import sys
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from serialization.errors import ExportError, FileError, first_line
from vkpte.sources.paging import converting_on_disk
from vkpte.sources.pretrained import adapter
from vkpte.sources.pretrained.fast_tokenizers import as_fast
from vkpte.sources.pretrained.files import (
    MEDIA_FILES,
    MODEL_FILES,
    TOKENIZER_FILES,
    CheckpointFiles,
    HubError,
)
from vkpte.sources.pretrained.fit import LoadedModel
from vulkan_backend.compat.quiet import quiet

_WEIGHT_FILES = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
USE_THE_ORIGINAL = "export the original model instead, with --quantize for a small file"
_TOWERS = {"vis": "vision", "image": "vision", "audio": "audio", "speech": "audio"}
"""A word in the name of a part of a configuration, and the tower that the part describes."""


def names_a_file(source: str) -> bool:
    """Whether the source is a .pt2 or another file, and so no checkpoint."""
    return os.path.isfile(source) or (source.endswith(".pt2") and not os.path.isdir(source))


def towers_of(config: Any) -> list[str]:
    parts = [name for name in config.sub_configs if getattr(config, name, None) is not None]
    return list({_TOWERS[word]: None for word in _TOWERS for name in parts if word in name})


def towers_left_out(config: Any, sees: bool = False) -> list[str]:
    """The note for a file that lacks a tower of this model. One that `sees` has that for vision."""
    if not (towers := [name for name in towers_of(config) if not (sees and name == "vision")]):
        return []
    takes = "text and images" if sees else "text"
    return [f"the file takes only {takes}, and leaves out the model's {' and '.join(towers)} tower"]


def without_video() -> contextlib.AbstractContextManager[Any]:
    """Inside, a processor is made without its video processor, which would need torchvision."""
    from transformers import ProcessorMixin

    listed = ProcessorMixin.get_attributes.__func__

    def others(kind: type) -> list[str]:
        return [name for name in listed(kind) if name != "video_processor"]

    return mock.patch.object(ProcessorMixin, "get_attributes", classmethod(others))


def with_template(processor: Any) -> Any:
    """A copy whose tokenizer has the chat template, which may be kept with either of the two."""
    processor = copy.copy(processor)
    processor.tokenizer = tokenizer = copy.deepcopy(processor.tokenizer)
    template = processor.chat_template or tokenizer.chat_template
    processor.chat_template = tokenizer.chat_template = template
    return processor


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
        self._own_files = CheckpointFiles(name, revision)
        self.quantisation = ""
        """The method with which its weights are already quantised, once `config` has been read."""
        self.notes: list[str] = []
        """What the user should know of the parts that are loaded so far."""

    def __str__(self) -> str:
        return self.name

    def take_notes(self) -> list[str]:
        notes, self.notes = self.notes, []
        return notes

    @cached_property
    def _adapter(self) -> adapter.Adapter | None:
        """A folder with a whole model's files is that model, even if an adapter lies beside it."""
        own = self._own_files
        if not (config := own.get(adapter.CONFIG)) or any(map(own.get, _WEIGHT_FILES)):
            return None
        return adapter.Adapter(config, next(filter(None, map(own.get, adapter.WEIGHTS)), None))

    @cached_property
    def files(self) -> CheckpointFiles:
        """Those of the model. For an adapter, that is its base model."""
        if not self._adapter:
            return self._own_files
        base = self._adapter.base
        revision = None if os.path.isdir(base) else self._adapter.settings.get("revision")
        files = CheckpointFiles(base, revision)
        try:
            _ = files.folder
        except FileError as error:
            raise type(error)(f"{self} is an adapter, and needs its base model: {error}") from None
        return files

    def _files_with(self, names: Iterable[str]) -> CheckpointFiles:
        """An adapter's own tokenizer or processor comes before its base model's."""
        own = self._own_files
        is_own = self._adapter and any(own.get(name) for name in names if "*" not in name)
        return own if is_own else self.files

    @cached_property
    def config(self) -> Any:
        files = self._files_with(["config.json"])
        with self._loading() as transformers:
            config = self._from_pretrained(transformers.AutoConfig, files)
            self._require_known_quantisation(config)
            if self._adapter:
                self._adapter.configure(config)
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

    def causal_model(self, whole: bool = False) -> Any:
        """The model that generates, in the checkpoint's own dtype. The `whole` one has towers."""
        generation = self.generation_config()
        with self._loading() as transformers:
            kind = (whole and self._named_class) or self.causal_class
            kind = kind or transformers.AutoModelForCausalLM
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
        if (path := self._get("generation_config.json")) is None:
            return None
        with self._loading() as transformers:
            try:
                return transformers.GenerationConfig(**json.loads(path.read_text("utf-8-sig")))
            except (OSError, ValueError, TypeError) as error:
                raise FileError(f"{path}: cannot read it: {first_line(error)}") from None

    def tokenizer(self) -> Any:
        """None if the checkpoint has none that loads. Damage is an error."""
        self._files_with(TOKENIZER_FILES).fetch_tokenizer()
        tokenizer = self._preprocessor("AutoTokenizer", "tokenizer", TOKENIZER_FILES)
        # Given no files, transformers makes a tokenizer that knows only its special tokens.
        if tokenizer is None or len(tokenizer) <= len(tokenizer.added_tokens_decoder):
            return None
        return tokenizer

    def generation_tokenizer(self) -> Any:
        """The tokenizer with its chat template, or None unless the `tokenizers` library runs it."""
        tokenizer = as_fast(self.tokenizer())
        # A multimodal model may keep its template with its processor.
        if tokenizer and not tokenizer.chat_template and (path := self._get("chat_template.json")):
            with self._loading():
                tokenizer.chat_template = json.loads(path.read_text("utf-8-sig"))["chat_template"]
        return tokenizer

    def chat_processor(self) -> Any:
        """What joins a chat's images to its text. Raises FileError if there is none."""
        (files := self._files_with(MEDIA_FILES)).fetch_tokenizer()
        files.fetch([*MEDIA_FILES, "chat_template.json"])
        if not files.matching(MEDIA_FILES):
            raise FileError(f"{self}: it has no image processor")
        with self._loading("its processor") as transformers:
            with without_video():
                processor = self._from_pretrained(
                    transformers.AutoProcessor, files, video_processor=None
                )
            if not hasattr(processor, "image_processor"):
                raise FileError(f"{self}: it has no processor that joins images to text")
            # The file resizes with Pillow, whether or not torchvision is installed here.
            processor.image_processor = self._from_pretrained(
                transformers.AutoImageProcessor, files, backend="pil"
            )
            return with_template(processor)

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

    def _get(self, name: str) -> Path | None:
        return self._files_with([name]).get(name)

    def _require_known_quantisation(self, config: Any) -> None:
        """transformers would load the codes of an unknown method as if they were the weights."""
        for part in config, config.get_text_config(decoder=True):
            if not (settings := getattr(part, "quantization_config", None)):
                continue
            from transformers.quantizers import AutoHfQuantizer

            self.quantisation = str(settings.get("quant_method") or "bitsandbytes")
            if not AutoHfQuantizer.supports_quant_method(settings):
                raise FileError(
                    f"{self}: its weights are quantised with the quant_method "
                    f"{settings.get('quant_method')!r}, which transformers cannot decode; "
                    f"{USE_THE_ORIGINAL}"
                )

    def _preprocessor(self, auto_class: str, kind: str, files: Iterable[str]) -> Any:
        (place := self._files_with(files)).fetch(files)
        try:
            with self._loading() as transformers:
                part = self._from_pretrained(getattr(transformers, auto_class), place)
        except HubError:
            raise
        except FileError as error:
            if problem := place.damaged(files):
                raise FileError(f"{self}: cannot load its {kind}: {problem}") from error
            # It may need another library or the checkpoint's own code. The model is still of use.
            if place.matching(files):
                self.notes.append(
                    f"{self}: cannot load the {kind}: {first_line(error.__cause__ or error)}"
                )
            return None
        # timm describes its images in config.json, and not in a file of their own.
        is_timm = getattr(self.config, "pretrained_cfg", None)
        return part if place.matching(files) or is_timm else None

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
        if self._adapter:
            options["config"] = copy.deepcopy(self.config)
        options |= {"dtype": dtype, "output_loading_info": True, "ignore_mismatched_sizes": True}
        try:
            with converting_on_disk(self._spill_folder):
                model, info = self._from_pretrained(kind, self.files, **options)
        except Exception as error:
            self.files.raise_if_from_hub(error)
            if isinstance(error, MemoryError) or not self.quantisation:
                raise
            raise FileError(
                f"{self}: its weights are quantised with {self.quantisation}, and do not load "
                f"here: {first_line(error)}; {USE_THE_ORIGINAL}"
            ) from error
        if self._adapter:
            try:
                model = self._adapter.applied_to(model)
            except ExportError as error:
                raise FileError(f"{self}: {error}") from error
            info = self._adapter.without_its_own(info)
        return LoadedModel(self.name, model.eval().requires_grad_(False), info)

    def _from_pretrained(self, kind: Any, files: CheckpointFiles, **options: Any) -> Any:
        options |= {"revision": files.commit} if files.commit else {}
        return kind.from_pretrained(files.source, trust_remote_code=False, **options)

    @contextlib.contextmanager
    def _loading(self, what: str = "the model") -> Iterator[Any]:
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
                raise FileError(f"{self}: cannot load {what}: {self._cause(error)}") from error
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
