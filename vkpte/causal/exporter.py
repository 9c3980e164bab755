"""`export_causal()`: a transformers model to a file that `vkpte generate` runs."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import Dim

import vulkan_backend
from serialization import InputError
from serialization.extras.generation import METHOD
from serialization.io.byte_range import StrPath
from vkpte.causal.checkpoint import ARCHITECTURES
from vkpte.causal.methods import Decode, Forward
from vkpte.causal.objects import generation_objects
from vkpte.causal.widening import in_float32

CONTEXT = 2048
_CHUNK = 128
# `forward` returns a whole vocabulary for each position: 300 MiB at this length, for Qwen.
_FORWARD_LENGTH = 512


def export_causal(
    model: Any,
    tokenizer: Any,
    path: StrPath,
    *,
    max_context: int | None = None,
    forward: bool = True,
    objects: Mapping[str, Any] | None = None,
    **options: Any,
) -> vulkan_backend.ExportReport:
    """Export with a cache of `max_context` tokens. The model is left as it was.

    The report's notes name each field of its generation config that the file does not apply.

    Args:
        tokenizer: the model's transformers tokenizer, or None to store none.
        forward: also export the plain `forward(input_ids, attention_mask)`.
        objects, options: as for `vulkan_backend.export`, such as `quantize="int4"`.
    """
    if type(model).__name__ not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise InputError(f"a {type(model).__name__} cannot be given a cache; these can: {known}")
    context = choose_context(model.config, max_context)
    model = in_float32(model)
    ids = torch.zeros(1, 2, dtype=torch.int64)
    chunk = Dim.DYNAMIC(max=min(context, _CHUNK))
    methods: dict[str, Any] = {METHOD: Decode(model, context).eval()}
    inputs = {METHOD: {"input_ids": ids, "positions": torch.arange(2)}}
    shapes = {METHOD: {"input_ids": {1: chunk}, "positions": {0: chunk}}}
    if forward:
        length = Dim.DYNAMIC(max=min(context, _FORWARD_LENGTH))
        methods["forward"] = Forward(model).eval()
        inputs["forward"] = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        shapes["forward"] = {name: {1: length} for name in inputs["forward"]}
    stored, notes = generation_objects(model, tokenizer, context, objects or {})
    report = vulkan_backend.export(
        methods, inputs, path, dynamic_shapes=shapes, objects=stored, **options
    )
    return dataclasses.replace(report, notes=(*report.notes, *notes))


def choose_context(config: Any, wanted: int | None) -> int:
    limit, what = config.max_position_embeddings, "positions"
    # Within its window, sliding attention is full attention.
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        limit, what = min((limit, what), (config.sliding_window, "tokens in its sliding window"))
    if wanted is None:
        return int(min(limit, CONTEXT))
    if type(wanted) is not int or wanted < 4:
        raise InputError(f"the context is {wanted!r}; give a whole number of at least 4 tokens")
    if wanted > limit:
        raise InputError(f"the context is {wanted}, but the model has {limit} {what}; use no more")
    return wanted
