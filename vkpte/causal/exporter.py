"""`export_causal()`: a transformers model to a file that `vkpte generate` runs."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import transformers
from torch.export import Dim

import vulkan_backend
from runtime_shim.generation.vision import TOWER, VISION, Vision
from serialization import ExportError, InputError
from serialization.extras.generation import METHOD, RUNNER_METHOD, SETTINGS, CacheRules, Settings
from serialization.io.byte_range import StrPath
from serialization.vk.operator_names import WITH_KV_CACHE
from vkpte.causal.adapters import replaceable_in, row_norms
from vkpte.causal.calibration import Progress, own_text
from vkpte.causal.methods import Decode, Forward, Recipe, metadata_methods
from vkpte.causal.objects import check_dropped, generation_objects
from vkpte.causal.probing import consecutive, find_recipe
from vkpte.causal.rope import scalings_of
from vkpte.causal.seeing import Sight, find_sight
from vkpte.causal.widening import in_float32
from vkpte.files.calibration_data import LENGTH, text_windows
from vkpte.sources.pretrained.adapter import merged
from vkpte.sources.pretrained.checkpoint import towers_left_out, with_template
from vkpte.sources.vision_steps import vision_steps

CONTEXT = 2048
NO_IMAGES_IN_CPP = "ExecuTorch's C++ callers pass no image to a cached method"
# `forward` returns a whole vocabulary for each position: 300 MiB at this length, for Qwen.
_FORWARD_LENGTH = 512
_FIXED_LENGTH = 128
_POSITION_LIMITS = "max_position_embeddings", "max_seq_len", "max_target_positions"


def export_causal(
    model: Any,
    tokenizer: Any,
    path: StrPath,
    *,
    max_context: int | None = None,
    forward: bool = True,
    objects: Mapping[str, Any] | None = None,
    lora_rank: int | None = None,
    calibration: bool | str | torch.Tensor | None = None,
    progress: Progress | None = None,
    llm_runner: bool = False,
    **options: Any,
) -> vulkan_backend.ExportReport:
    """Export with a cache of `max_context` tokens. The model is left as it was.

    A field of its generation config that the file cannot apply is an error, unless the option
    `drop_settings` lists it.
    A `PeftModel` is exported with its active adapters merged.

    Args:
        tokenizer: the model's transformers tokenizer, or None to store none. With its processor
            instead, the file takes images too, and it is an error if it cannot.
        forward: also export the plain `forward(input_ids, attention_mask)`.
        lora_rank: leave room for LoRA adapters up to this rank.
        calibration: True to calibrate the quantised weights on a text that the model writes
            itself. Or a text, or token ids as [windows, length].
        progress: called with the steps done and their number, first of writing that text and then
            of calibrating.
        llm_runner: write the file that ExecuTorch's LLM runner loads, with `target="stock"` or
            after `vkpte compile --embed`. Its `forward` is what `decode` is otherwise, and other
            methods give the model's sizes.
        objects, options: as for `vulkan_backend.export`, such as `quantize="int4"`.
    """
    if llm_runner and not forward:
        raise InputError("ExecuTorch's LLM runner calls `forward`; leave out forward=False")
    model = merged(model)
    cached = Cached.of(model, max_context, options.get("target", "shim"))
    if isinstance(processor := tokenizer, transformers.ProcessorMixin):
        if llm_runner or options.get("target") == "stock":
            raise InputError(f"{NO_IMAGES_IN_CPP}; give the tokenizer in place of the processor")
        processor = with_template(processor)
        try:
            cached = cached.seeing(processor, vision_steps(processor, model.config))
        except ExportError as error:
            raise ExportError(f"a {type(model).__name__} cannot take images: {error}") from error
        tokenizer = processor.tokenizer
    if calibration is not None and calibration is not False:
        if not (options.get("quantize") or options.get("bits")):
            raise InputError("calibration improves quantised weights; give quantize or bits too")
        windows = cached.windows(calibration, tokenizer, progress)
        options["calibration"] = cached.calibration(windows, forward and not llm_runner, progress)
    options |= {"forward": forward, "objects": objects, "lora_rank": lora_rank}
    report = cached.export(tokenizer, path, llm_runner=llm_runner, **options)
    notes = towers_left_out(model.config, sees=cached.sight is not None)
    return dataclasses.replace(report, notes=(*report.notes, *notes))


@dataclasses.dataclass(frozen=True)
class Cached:
    """A model that is known to work with a cache."""

    model: Any
    """Its float32 twin."""
    context: int
    recipe: Recipe
    sight: Sight | None = None

    @classmethod
    def of(cls, model: Any, max_context: int | None, target: str = "shim") -> "Cached":
        if not isinstance(model, transformers.GenerationMixin):
            raise InputError(f"a {type(model).__name__} is not a transformers language model")
        if model.config.is_encoder_decoder:
            raise ExportError(f"a {type(model).__name__} has an encoder; use export_seq2seq")
        context, twin = choose_context(model, max_context), in_float32(model)
        recipe = find_recipe(twin, context)
        if target != "stock":  # C++ takes the memory for the largest sizes at once.
            recipe = recipe.with_long_chunks(context)
        if any(hasattr(module, "is_transposed") for module in twin.modules()):
            # In this form, each token's experts are found without sorting the tokens.
            twin.set_experts_implementation("batched_mm")
        return cls(twin, context, recipe)

    def seeing(self, processor: Any, vision: Vision) -> "Cached":
        """The same with its vision tower. Raises ExportError with the cause if that fails."""
        sight = find_sight(self.model, self.recipe, self.context, processor, vision)
        if sight.vision.three_axes and self.rules.plain_length:
            raise ExportError("its rotary frequencies depend on positions in three axes")
        return dataclasses.replace(self, recipe=sight.feed.within(self.recipe), sight=sight)

    @property
    def decode(self) -> Decode:
        return Decode(self.model, self.context, self.recipe).eval()

    @property
    def forward_lengths(self) -> range:
        """A recurrence is traced step by step, and so for one length."""
        recipe = self.recipe
        if recipe.branches_on_length or any(layer.recurrences for layer in recipe.layers):
            return range(most := min(self.context, _FIXED_LENGTH), most + 1)
        return range(1, min(self.context, _FORWARD_LENGTH) + 1)

    @property
    def rules(self) -> CacheRules:
        recipe, context = self.recipe, self.context
        rewinds = [0 for layer in recipe.layers if layer.convolutions or layer.recurrences]
        rewinds += [
            slots - (layer.window or 0)
            for layer in recipe.layers
            if (slots := recipe.slots(layer, context)) < context
        ]
        scalings = [s for s in scalings_of(self.model) if s.plain_length < context]
        return CacheRules(
            pads=recipe.pads,
            rewind=min(rewinds, default=None),
            plain_length=min((scaling.plain_length for scaling in scalings), default=None),
            switches=any(scaling.kind == "longrope" for scaling in scalings),
        )

    def windows(self, given: Any, tokenizer: Any, progress: Progress | None = None) -> torch.Tensor:
        """The tokens for `export_causal`'s `calibration`, as [windows, length]."""
        lengths = self.forward_lengths
        length = min(LENGTH, lengths[-1])
        if given is True:
            return own_text(self.model, length, progress)
        if isinstance(given, str):
            return torch.from_numpy(text_windows(given, tokenizer, length))
        is_ids = isinstance(given, torch.Tensor) and given.dim() == 2 and given.numel()
        if not is_ids or given.is_floating_point() or given.shape[1] not in lengths:
            raise InputError(
                "calibration must be True, a text, or token ids as [windows, length] with a length "
                f"from {lengths[0]} to {lengths[-1]}"
            )
        return given.long()

    def calibration(
        self, windows: torch.Tensor, forward: bool = True, progress: Progress | None = None
    ) -> vulkan_backend.Calibration:
        """It runs `forward`, which is traced for the purpose if the file will not have it."""
        samples = [
            {"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in windows.split(1)
        ]
        return vulkan_backend.Calibration(
            {"forward": samples},
            model=None if forward else Forward(self.model).eval(),
            logits=True,
            progress=progress,
        )

    def export(
        self,
        tokenizer: Any,
        path: StrPath,
        *,
        forward: bool = True,
        objects: Mapping[str, Any] | None = None,
        lora_rank: int | None = None,
        llm_runner: bool = False,
        drop_settings: Sequence[str] = (),
        **options: Any,
    ) -> vulkan_backend.ExportReport:
        recipe, for_stock = self.recipe, options.get("target") == "stock"
        if for_stock:
            recipe = consecutive(self.model, recipe, self.context)
        if llm_runner and (length := self.rules.plain_length):
            raise ExportError(
                f"past {length} tokens this model needs the text's length, which ExecuTorch's LLM "
                f"runner does not pass; give a context of at most {length}"
            )
        # That runner would prefill with `forward` and go on with `decode`, whose cache is another.
        cached = RUNNER_METHOD if llm_runner else METHOD
        wanted = options.get("replaceable", ())
        options["replaceable"] = replaceable_in(self.model, wanted, lora_rank)
        methods: dict[str, Any] = {cached: Decode(self.model, self.context, recipe).eval()}
        ids, along = _tokens(range(1, self.recipe.chunk + 1))
        inputs: dict[str, Any] = {
            cached: {"input_ids": ids, "positions": torch.arange(ids.shape[1])}
        }
        shapes = {cached: {"input_ids": along(1), "positions": along(0)}}
        if self.rules.plain_length:
            inputs[cached]["length"] = vulkan_backend.optional(torch.tensor([2]), 0)
            shapes[cached]["length"] = None
        if sight := self.sight:
            for name, example in sight.feed.examples(ids.shape[1]).items():
                inputs[cached][name] = vulkan_backend.optional(example, 0, like="positions")
                shapes[cached][name] = along(0)
            methods[TOWER] = sight.tower
            inputs[TOWER], shapes[TOWER] = sight.tower_inputs(self.context)
            objects = {VISION: sight.vision.to_bytes(), **(objects or {})}
        if forward and not llm_runner:
            methods["forward"] = Forward(self.model).eval()
            ids, along = _tokens(self.forward_lengths)
            inputs["forward"] = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
            shapes["forward"] = {name: along(1) for name in inputs["forward"]}
        stored, notes = generation_objects(
            self.model,
            tokenizer,
            self.context,
            objects or {},
            self.rules,
            (),
            check_dropped(drop_settings),
        )
        stored |= row_norms(self.model, lora_rank)
        if llm_runner:
            settings = Settings.from_bytes(stored[SETTINGS], "objects")
            metadata = metadata_methods(self.model, settings, self.recipe.chunk)
            methods |= metadata
            inputs |= dict.fromkeys(metadata, ())
        if self.recipe.chunk == 1:
            notes.append("this model reads a prompt one token at a time, as slowly as it replies")
        report = vulkan_backend.export(
            methods, inputs, path, dynamic_shapes=shapes, objects=stored, **options
        )
        if for_stock:
            notes += self._stock_notes(cached, report)
        elif llm_runner:
            notes.append("for ExecuTorch's LLM runner, run `vkpte compile --embed` on this file")
        return dataclasses.replace(report, notes=(*report.notes, *notes))

    def _stock_notes(self, method: str, report: vulkan_backend.ExportReport) -> Iterator[str]:
        yield f"C++ callers of {method} must give consecutive positions below {self.context}"
        layers = sum(bool(layer.key) for layer in self.recipe.layers)
        if (others := layers - report.delegated.get(WITH_KV_CACHE, 0)) > 0:
            yield (
                f"{others} of {layers} layers rewrite their whole cache at each step, since C++'s "
                "own cached attention is only plain and causal; keep the context small"
            )


def _tokens(lengths: range) -> tuple[torch.Tensor, Callable[[int], Any]]:
    """Example ids, and the dynamic shape of an input that has their length on some axis."""
    if len(lengths) == 1:
        return torch.zeros(1, lengths[0], dtype=torch.int64), lambda _: None
    length = Dim.DYNAMIC(max=lengths[-1])
    return torch.zeros(1, 2, dtype=torch.int64), lambda axis: {axis: length}


def choose_context(model: Any, wanted: int | None) -> int:
    """Dynamic scaling lets a text pass the model's own limit, if that is asked for."""
    config = model.config.get_text_config(decoder=True)
    limits = (getattr(config, name, None) for name in _POSITION_LIMITS)
    limit = next((limit for limit in limits if limit and limit > 0), None)
    if wanted is None:
        return int(min(limit or CONTEXT, CONTEXT))
    if type(wanted) is not int or wanted < 4:
        raise InputError(f"the context is {wanted!r}; give a whole number of at least 4 tokens")
    stretch = min((scaling.factor for scaling in scalings_of(model)), default=1)
    if limit and wanted > (limit := int(limit * stretch)):
        raise InputError(
            f"the context is {wanted}, but the model has {limit} positions; use no more"
        )
    return wanted
