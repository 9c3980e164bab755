"""Loads a causal model and its tokenizer from a Hugging Face name or folder."""

import os
from typing import Any

from serialization import FileError
from vkpte.pretrained import loading, missing_weights

ARCHITECTURES = ("LlamaForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM", "GPT2LMHeadModel")


def causal_config(source: str) -> Any:
    """The model's configuration, or None if it is not one of `ARCHITECTURES`."""
    if os.path.isfile(source) or (source.endswith(".pt2") and not os.path.isdir(source)):
        return None
    with loading(source) as transformers:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    return config if set(config.architectures or ()) & set(ARCHITECTURES) else None


def load_model(source: str) -> Any:
    """In the checkpoint's own dtype."""
    with loading(source) as transformers:
        model, found = transformers.AutoModelForCausalLM.from_pretrained(
            source, dtype="auto", trust_remote_code=False, output_loading_info=True
        )
    if problem := missing_weights(source, found):
        raise FileError(problem)
    return model.eval().requires_grad_(False)


def load_tokenizer(source: str) -> Any:
    """None if the checkpoint has none that the `tokenizers` library runs."""
    try:
        with loading(source) as transformers:
            tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except FileError:
        return None
    # Given no files, transformers makes a tokenizer that knows only its special tokens.
    is_empty = len(tokenizer) <= len(tokenizer.added_tokens_decoder)
    return tokenizer if hasattr(tokenizer, "backend_tokenizer") and not is_empty else None
