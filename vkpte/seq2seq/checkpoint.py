"""Makes a `EncoderDecoder` from a Hugging Face name or folder."""

import os
from typing import Any

import torch

from vkpte.causal.checkpoint import generation_config, load_tokenizer
from vkpte.pretrained import loading, named_class
from vkpte.seq2seq.exporter import EncoderDecoder
from vkpte.sources.preprocessors import Preprocessors


def is_seq2seq(source: str) -> bool:
    """Whether it is an encoder-decoder with a head that generates."""
    if os.path.isfile(source) or (source.endswith(".pt2") and not os.path.isdir(source)):
        return False
    with loading(source) as transformers:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        kind = named_class(config)
        return bool(config.is_encoder_decoder and kind and kind.can_generate())


def load_pair(source: str, model: Any, context: int | None) -> EncoderDecoder:
    """`model` is the checkpoint in float32. It gets back the 16-bit matrices that it had."""
    with loading(source) as transformers:
        stored = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False).dtype
    if stored in (torch.float16, torch.bfloat16):
        for matrix in (each for each in model.parameters() if each.dim() == 2):
            if torch.equal(narrow := matrix.to(stored), matrix):
                matrix.data = narrow
    model.generation_config = generation_config(source) or model.generation_config
    parts = Preprocessors(source, model).parts
    preprocessor = next((part for kind, part in parts.items() if kind != "tokenizer"), None)
    return EncoderDecoder.of(model, load_tokenizer(source), preprocessor, context)
