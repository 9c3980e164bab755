"""Models with Llama 3.2's shapes and random weights, built in a few megabytes."""

import re
from typing import Any

from serialization import InputError

# Layers, width, feed-forward width, heads, key-value heads, vocabulary.
_SHAPES = {
    "llama-1b": (16, 2048, 8192, 32, 8, 128256),
    "llama-3b": (28, 3072, 8192, 24, 8, 128256),
}
_SCALED = re.compile(r"llama-([1-9]\d*)x([1-9]\d*)")
_POOL = 1 << 22
# Odd, so that no two rows start at the same place in a quantisation group.
_ROW_STEP = 17


def is_llama(name: str) -> bool:
    return name in _SHAPES or bool(_SCALED.fullmatch(name))


def build(name: str) -> Any:
    """Each matrix is an overlapping view of one pool of random numbers, at its own offset.

    So all have different bytes, and none is stored once for several, as equal ones would be.
    """
    import torch
    import transformers

    layers, width, inner, heads, key_heads, vocabulary = _shape(name)
    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=inner,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        vocab_size=vocabulary,
        tie_word_embeddings=True,
    )
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    random = torch.Generator().manual_seed(0)
    size = _POOL + _ROW_STEP * (vocabulary + inner)
    pool = (torch.randn(size, generator=random) / width**0.5).bfloat16()
    for index, module in enumerate(m for m in model.modules() if hasattr(m, "weight")):
        shape = module.weight.shape
        if len(shape) == 1:
            weight = 1 + torch.randn(shape, generator=random) / 10
        else:
            weight = pool.as_strided(shape, (_ROW_STEP, 1), index * 1009)
        module.weight = torch.nn.Parameter(weight, requires_grad=False)
    model.lm_head.weight = model.model.embed_tokens.weight
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    return model.eval()


def _shape(name: str) -> tuple[int, ...]:
    if (match := _SCALED.fullmatch(name)) is None:
        return _SHAPES[name]
    layers, width = map(int, match.groups())
    if width % 128:
        raise InputError(f"{name}: the width must be a multiple of 128")
    return layers, width, 4 * width, width // 64, width // 128, 16 * width
