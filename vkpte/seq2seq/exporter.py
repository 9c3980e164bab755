"""`export_seq2seq()`: a transformers encoder-decoder to a file that `vkpte generate` runs."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers
from torch.export import Dim

import vulkan_backend
from serialization import ExportError, InputError
from serialization.extras.generation import ENCODER, METHOD, CacheRules
from serialization.io.byte_range import StrPath
from vkpte.causal.adapters import replaceable_in, row_norms
from vkpte.causal.cache import LayerLayout
from vkpte.causal.exporter import choose_context
from vkpte.causal.methods import Decode, Recipe
from vkpte.causal.objects import check_dropped, generation_objects
from vkpte.causal.probing import find_recipe, probing, trying
from vkpte.causal.widening import in_float32
from vkpte.seq2seq.methods import TEXT, Conditioned, Encode, EncoderMemory, first_step
from vkpte.seq2seq.readers import SourceReader, reader_of
from vkpte.sources.preprocessors import Preprocessors
from vkpte.sources.pretrained import Checkpoint
from vkpte.sources.pretrained.adapter import merged
from vkpte.sources.pretrained.fast_tokenizers import as_fast

_SPARE_SLOTS = 2  # The probe leaves these empty, to show that the decoder does not look at them.


def export_seq2seq(
    model: Any,
    processor: Any,
    path: StrPath,
    *,
    max_context: int | None = None,
    objects: Mapping[str, Any] | None = None,
    lora_rank: int | None = None,
    **options: Any,
) -> vulkan_backend.ExportReport:
    """Export the methods `encode` and `decode`. The model is left as it was.

    Args:
        processor: the model's transformers processor, or for a text model its tokenizer.
        max_context: the most tokens in a reply, and in a text that the encoder reads.
        lora_rank: leave room for LoRA adapters up to this rank.
        objects, options: as for `vulkan_backend.export`, such as `quantize="int8"`.
    """
    parts = (getattr(processor, name, None) for name in ("image_processor", "feature_extractor"))
    tokenizer, preprocessor = (
        getattr(processor, "tokenizer", processor),
        next(filter(None, parts), None),
    )
    pair = EncoderDecoder.of(merged(model), as_fast(tokenizer), preprocessor, max_context)
    return pair.export({}, {}, path, objects=objects, lora_rank=lora_rank, **options)


@dataclasses.dataclass(frozen=True)
class EncoderDecoder:
    """An encoder and a decoder that are known to work through a memory and a cache."""

    model: Any
    """Their float32 twin."""
    tokenizer: Any
    reader: SourceReader
    context: int
    start: int
    """The decoder's first token."""
    encoded: torch.Tensor
    """The encoder's result for the reader's sample."""
    layouts: list[LayerLayout]
    recipe: Recipe

    @classmethod
    def of(
        cls, model: Any, tokenizer: Any, preprocessor: Any, max_context: int | None
    ) -> "EncoderDecoder":
        if not (
            isinstance(model, transformers.GenerationMixin) and model.config.is_encoder_decoder
        ):
            raise InputError(f"a {type(model).__name__} is no encoder-decoder that generates")
        context, twin = choose_context(model, max_context), in_float32(model)
        is_text = twin.main_input_name == TEXT
        if is_text and tokenizer is not None and max_context is None:
            context = min(context, tokenizer.model_max_length)
        with probing(twin):
            start, reader = _start_token(twin), reader_of(twin, tokenizer, preprocessor, context)
            encoded, layers = trying(
                "it fails with transformers' cache", lambda: first_step(twin, reader.sample)
            )
            if not layers or any(layer.keys is None for layer in layers):
                raise ExportError("its decoder does not keep the encoder's keys in each layer")
            layouts = [LayerLayout(layer.keys.shape, layer.values.shape) for layer in layers]
            memory = EncoderMemory(layouts, encoded.shape[1] + _SPARE_SLOTS * is_text)
            trying("its keys do not fit a buffer", lambda: memory.store(layers))
        recipe = find_recipe(Conditioned(twin, memory, encoded), context, chunk=1)
        return cls(twin, tokenizer, reader, context, start, encoded, layouts, recipe)

    @classmethod
    def from_checkpoint(
        cls, checkpoint: Checkpoint, model: Any, max_context: int | None
    ) -> "EncoderDecoder":
        """`model` is the checkpoint in float32. It gets back the 16-bit matrices that it had."""
        if (stored := checkpoint.config.dtype) in (torch.float16, torch.bfloat16):
            for matrix in (each for each in model.parameters() if each.dim() == 2):
                if torch.equal(narrow := matrix.to(stored), matrix):
                    matrix.data = narrow
        model.generation_config = checkpoint.generation_config() or model.generation_config
        parts = Preprocessors(checkpoint, model).parts
        preprocessor = next((part for kind, part in parts.items() if kind != "tokenizer"), None)
        return cls.of(model, checkpoint.generation_tokenizer(), preprocessor, max_context)

    def export(
        self,
        methods: Mapping[str, Any],
        inputs: Mapping[str, Any],
        path: StrPath,
        *,
        dynamic_shapes: Mapping[str, Any] | None = None,
        objects: Mapping[str, Any] | None = None,
        lora_rank: int | None = None,
        drop_settings: Sequence[str] = (),
        **options: Any,
    ) -> vulkan_backend.ExportReport:
        """Like `vulkan_backend.export`, with the two methods added."""
        model, context, name = self.model, self.context, self.model.main_input_name
        options["replaceable"] = replaceable_in(model, options.get("replaceable", ()), lora_rank)
        memory = EncoderMemory(self.layouts, context if name == TEXT else self.encoded.shape[1])
        decoder = Conditioned(model, memory, self.encoded)
        methods = {
            **methods,
            ENCODER: Encode(model, memory).eval(),
            METHOD: Decode(decoder, context, self.recipe).eval(),
        }
        step = {"input_ids": torch.tensor([[self.start]]), "positions": torch.tensor([0])}
        inputs = {**inputs, ENCODER: {name: self.reader.sample}, METHOD: step}
        length = {name: {1: Dim.DYNAMIC(max=context)}} if name == TEXT else None
        shapes = {**(dynamic_shapes or {}), ENCODER: length, METHOD: None}
        given, rules = {**self.reader.objects, **(objects or {})}, CacheRules(pads=False, rewind=0)
        unread = *self.reader.applied, *check_dropped(drop_settings)
        stored, notes = generation_objects(
            model, self.tokenizer, context, given, rules, [self.start], unread
        )
        stored |= row_norms(model, lora_rank)
        report = vulkan_backend.export(
            methods, inputs, path, dynamic_shapes=shapes, objects=stored, **options
        )
        return dataclasses.replace(report, notes=(*report.notes, *notes))


def _start_token(model: Any) -> int:
    config = model.generation_config
    for token in config.decoder_start_token_id, config.bos_token_id:
        if isinstance(token, int):
            return token
    raise ExportError("its generation config has no decoder_start_token_id")
