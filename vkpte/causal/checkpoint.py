"""Loads a causal model and its tokenizer from a Hugging Face name or folder."""

import json
from pathlib import Path
from typing import Any

from serialization import FileError
from serialization.errors import first_line
from vkpte.causal.marian import as_fast
from vkpte.output import note
from vkpte.paging import converting_on_disk
from vkpte.pretrained import (
    TOKENIZER_FILES,
    checkpoint_config,
    damaged_file,
    files_of,
    loading,
    local_file,
    missing_weights,
    unused_weights,
)


def causal_config(source: str) -> Any:
    """The model's configuration, or None if it is not a causal language model."""
    if (config := checkpoint_config(source)) is None:
        return None
    with loading(source) as transformers:
        kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    return config if kind and kind.__name__ in (config.architectures or ()) else None


def load_model(source: str, spill_folder: Path | None = None) -> Any:
    """Load the model in the checkpoint's own dtype. Converted weights go to `spill_folder`."""
    generation = generation_config(source)
    with loading(source) as transformers, converting_on_disk(spill_folder):
        model, found = transformers.AutoModelForCausalLM.from_pretrained(
            source,
            dtype="auto",
            generation_config=generation,
            trust_remote_code=False,
            output_loading_info=True,
        )
    if problem := missing_weights(source, found):
        raise FileError(problem)
    if unused := unused_weights(source, model, found):
        note(unused)
    return model.eval().requires_grad_(False)


def load_tokenizer(source: str) -> Any:
    """None if the checkpoint has none that the `tokenizers` library runs. Damage is an error."""
    try:
        with loading(source) as transformers:
            tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except FileError as error:
        if damaged_file(source, TOKENIZER_FILES):
            raise
        # It may need another library or the checkpoint's own code, and the model is still of use.
        if files_of(source, TOKENIZER_FILES):
            note(f"{source}: cannot load the tokenizer: {first_line(error.__cause__ or error)}")
        return None
    # Given no files, transformers makes a tokenizer that knows only its special tokens.
    is_empty = len(tokenizer) <= len(tokenizer.added_tokens_decoder)
    return None if is_empty else as_fast(tokenizer)


def generation_config(source: str) -> Any:
    """None if there is no such file. transformers would pass over one that it cannot parse."""
    if (path := local_file(source, "generation_config.json")) is None:
        return None
    with loading(source) as transformers:
        try:
            return transformers.GenerationConfig(**json.loads(path.read_text("utf-8-sig")))
        except (OSError, ValueError, TypeError) as error:
            problem = first_line(error)
    raise FileError(f"{path}: cannot read it: {problem}")
