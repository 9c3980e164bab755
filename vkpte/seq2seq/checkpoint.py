"""Makes an `EncoderDecoder` from a Hugging Face name or folder."""

from typing import Any

import torch

from vkpte.causal.checkpoint import generation_config, load_tokenizer
from vkpte.pretrained import checkpoint_config, loading, named_class
from vkpte.seq2seq.exporter import EncoderDecoder
from vkpte.sources.preprocessors import Preprocessors


def is_seq2seq(source: str) -> bool:
    """Whether it is an encoder-decoder with a head that generates."""
    if (config := checkpoint_config(source)) is None:
        return False
    with loading(source):
        kind = named_class(config)
        return bool(config.is_encoder_decoder and kind and kind.can_generate())


def load_pair(source: str, model: Any, context: int | None) -> EncoderDecoder:
    """`model` is the checkpoint in float32. It gets back the 16-bit matrices that it had."""
    stored = checkpoint_config(source).dtype
    if stored in (torch.float16, torch.bfloat16):
        for matrix in (each for each in model.parameters() if each.dim() == 2):
            if torch.equal(narrow := matrix.to(stored), matrix):
                matrix.data = narrow
    model.generation_config = generation_config(source) or model.generation_config
    parts = Preprocessors(source, model).parts
    preprocessor = next((part for kind, part in parts.items() if kind != "tokenizer"), None)
    return EncoderDecoder.of(model, load_tokenizer(source), preprocessor, context)
