"""Stores a tokenizer, and asks the model how its texts may be batched."""

from typing import Any

import torch
from tokenizers import Tokenizer, normalizers

from serialization.errors import ExportError
from vkpte.sources import media
from vkpte.sources.examples import agree
from vkpte.sources.made_up import Tensors, accepted_inputs
from vkpte.sources.pretrained.fast_tokenizers import as_fast
from vkpte.tasks.texts import TextEncoder, TextSteps, token_inputs
from vulkan_backend.compat.programs import attributes_restored

_NO_LIMIT = 2**31
"""A tokenizer with no limit gives a huge number for it."""
_SHORT_LENGTHS = 2, 5
_TEXTS = (
    (media.passage(0, 1),),
    (" Zoë's café,\tin 東京: 3.5%! ",),
    (media.question(1), media.passage(1, 1)),
)


def positions(model: Any) -> int | None:
    """The most tokens that the model takes. RoBERTa's positions start after its padding's."""
    count = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return count - (0 if padding is None else padding + 1) if count and count > 0 else None


def token_limit(model: Any, wanted: int | None) -> int | None:
    limits = [limit for limit in (wanted, positions(model)) if limit and 0 < limit < _NO_LIMIT]
    return int(min(limits)) if limits else None


def stored_tokenizer(tokenizer: Any, steps: TextSteps, lower_case: bool) -> bytes:
    """The tokenizer's JSON, once it is seen to give by itself what transformers gives."""
    kind = type(tokenizer).__name__
    if (fast := as_fast(tokenizer)) is None:
        raise ExportError(f"its {kind} is written in Python, and cannot be stored")
    content = fast.backend_tokenizer.to_str().encode()
    encoder = TextEncoder(content, steps, _NO_LIMIT, kind)
    for texts in _TEXTS:
        ours = token_inputs(encoder.tokenizer.encode(*texts))
        for name, values in tokenizer(*texts).items():
            if name not in ours or ours[name].tolist() != values:
                raise ExportError(f"its {kind} makes {name!r} in a way that cannot be stored")
    stored: Tokenizer = encoder.tokenizer
    if lower_case:
        later = [] if stored.normalizer is None else [stored.normalizer]
        stored.normalizer = normalizers.Sequence([normalizers.Lowercase(), *later])
    return str(stored.to_str()).encode()


def sample_row(model: Any, tokenizer: Any) -> Tensors:
    """A short text's inputs, with room left for padding."""
    length = max(min(positions(model) or _NO_LIMIT, 32) // 2, 1)
    row = tokenizer(media.question(0), truncation=True, max_length=length, return_tensors="pt")
    return {name: row[name][:, :length] for name in row if name in accepted_inputs(model)}


def harmless_padding(model: Any, tokenizer: Any, row: Tensors, output: str) -> int | None:
    """The token with which padding leaves the model's answer as it was, if there is one."""
    ids = getattr(model.config.get_text_config(), "pad_token_id", None), tokenizer.pad_token_id
    pad_id = next((each for each in ids if isinstance(each, int) and each >= 0), 0)
    compared = False
    # A convolution carries padding only a few tokens far, so it shows only in a short text.
    for length in (*_SHORT_LENGTHS, None):
        short = {name: values[:, :length] for name, values in row.items()}
        padded = {
            name: torch.cat([values, torch.full_like(values, pad_id * (name == "input_ids"))], 1)
            for name, values in short.items()
        }
        if (plain := answer(model, short, output)) is None:
            continue
        got = answer(model, padded, output)
        if got is None or not agree([got[:, : plain.shape[1]]], [plain]):
            return None
        compared = True
    return pad_id if compared else None


def answer(model: Any, inputs: Tensors, output: str) -> torch.Tensor | None:
    """None if the model refuses these inputs."""
    try:
        with attributes_restored(model):
            return model(**inputs)[output]
    except MemoryError:
        raise
    except Exception:
        return None
