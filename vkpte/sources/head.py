"""Loads a checkpoint into the class whose head it holds."""

import sys
from typing import Any

import torch

from vkpte.pretrained import (
    loading,
    missing_weights,
    named_class,
    unused_keys,
    unused_weights,
)


def load_with_head(source: str) -> tuple[Any, list[str]]:
    """The model in float32 and without a cache, and what the user should know of it."""
    with loading(source) as transformers:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        kind = named_class(config)
        model, found = _load(kind or transformers.AutoModel, source)
        notes = []
        # A pre-training head computes a loss, which is of no use for inference.
        names = config.architectures or []
        if kind is None and not any(name.endswith("ForPreTraining") for name in names):
            heads = _fitting_heads(source, model) if unused_keys(model, found) else []
            if len(heads) == 1:
                model, found = _load(heads[0], source)
            elif heads:
                notes.append(
                    f"{source}: its weights suit {' and '.join(h.__name__ for h in heads)}, so no "
                    'head is exported; name one under "architectures" in config.json'
                )
            if names:
                notes.append(
                    f"{source}: transformers has no architecture {names[0]!r}, so it is loaded "
                    f"as a {type(model).__name__}"
                )
    for module in model.modules():
        if getattr(getattr(module, "config", None), "use_cache", False):
            module.config.use_cache = False
    # Not an error: an encoder's checkpoint often lacks a pooler that nobody reads.
    if problem := missing_weights(source, found):
        notes.append(f"{problem}; what depends on them is random")
    notes += filter(None, [unused_weights(source, model, found)])
    return model.eval().requires_grad_(False), notes


def _load(kind: Any, source: str) -> tuple[Any, dict[str, Any]]:
    model, found = kind.from_pretrained(
        source, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
    )
    return model, found


def _fitting_heads(source: str, base: Any) -> list[Any]:
    """The classes of the base model's family that take exactly the checkpoint's weights."""
    family = sys.modules[type(base).__module__]
    names = [name for name in getattr(family, "__all__", ()) if "For" in name or "Head" in name]
    fitting = []
    for name in (name for name in names if not name.endswith("ForPreTraining")):
        try:
            model, found = _load(getattr(family, name), source)
        except MemoryError:
            raise
        except Exception:  # This head needs other shapes, or another configuration.
            continue
        if not (found["missing_keys"] or unused_keys(model, found)):
            fitting.append(type(model))
    return fitting
