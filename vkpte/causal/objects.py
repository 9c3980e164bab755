"""The tokenizer, chat template and generation settings, as the objects of a .pte."""

from typing import Any

from serialization.generation import CHAT_TEMPLATE, SETTINGS, TOKENIZER, Settings


def generation_objects(model: Any, tokenizer: Any, context: int) -> dict[str, bytes]:
    objects = {SETTINGS: _settings(model, tokenizer, context).to_bytes()}
    if tokenizer is not None:
        objects[TOKENIZER] = tokenizer.backend_tokenizer.to_str().encode()
        template = tokenizer.chat_template
        if template := template.get("default") if isinstance(template, dict) else template:
            objects[CHAT_TEMPLATE] = template.encode()
    return objects


def _settings(model: Any, tokenizer: Any, context: int) -> Settings:
    config = model.generation_config
    stop = config.eos_token_id
    if stop is None and tokenizer is not None:
        stop = tokenizer.eos_token_id
    temperature = 1.0 if config.temperature is None else config.temperature
    special = {} if tokenizer is None else tokenizer.special_tokens_map
    return Settings(
        context=context,
        stop_tokens=[stop] if isinstance(stop, int) else list(stop or ()),
        temperature=temperature if config.do_sample else 0.0,
        top_p=config.top_p or 1.0,
        top_k=config.top_k or 0,
        repetition_penalty=config.repetition_penalty or 1.0,
        special_tokens={name: text for name, text in special.items() if isinstance(text, str)},
    )
