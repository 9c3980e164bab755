"""The tokenizer, chat template and generation settings, as the objects of a .pte.

A field of the generation config that cannot be applied is refused.
"""

import contextlib
import dataclasses
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import transformers

from runtime_shim.generation.chat_template import ChatTemplate
from runtime_shim.generation.responses import ResponseTemplate
from serialization import InputError, VkpteError
from serialization.extras.generation import (
    CHAT_TEMPLATE,
    RESPONSE_TEMPLATE,
    SETTINGS,
    TOKENIZER,
    CacheRules,
    Settings,
    is_valid,
    template_object,
)

# These have the same name and meaning in `Settings`.
_APPLIED = {
    *("temperature", "top_k", "top_p", "top_h", "min_p", "typical_p", "epsilon_cutoff"),
    *("eta_cutoff", "repetition_penalty", "encoder_repetition_penalty", "no_repeat_ngram_size"),
    *("encoder_no_repeat_ngram_size", "sequence_bias", "bad_words_ids", "suppress_tokens"),
    *("begin_suppress_tokens", "min_length", "min_new_tokens", "forced_bos_token_id"),
    *("forced_eos_token_id", "exponential_decay_length_penalty", "remove_invalid_values"),
    *("stop_strings", "max_time", "max_length", "max_new_tokens"),
    *("num_beams", "length_penalty", "early_stopping", "renormalize_logits"),
}

# These change how transformers works or what else it returns, and none of one prompt's tokens.
_WITHOUT_EFFECT = {
    *("transformers_version", "bos_token_id", "pad_token_id", "decoder_start_token_id"),
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size"),
    *("compile_config", "disable_compile", "continuous_batching_config", "low_memory"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    "return_dict_in_generate",
    # Speculative decoding gives the model's own tokens.
    *("is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule"),
    *("assistant_confidence_threshold", "assistant_early_exit", "assistant_lookbehind"),
    *("target_lookbehind", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
    *("speculation_type", "use_mtp"),
}

# The values at which a feature that is not applied is off.
_OFF = {"num_beam_groups": 1, "num_return_sequences": 1, "guidance_scale": 1}

_TOP_K = 50
"""What transformers samples from when the config says nothing."""


def generation_objects(
    model: Any,
    tokenizer: Any,
    context: int,
    given: Mapping[str, Any],
    rules: CacheRules | None = None,
    start_tokens: Sequence[int] = (),
    elsewhere: Collection[str] = (),
) -> tuple[dict[str, Any], list[str]]:
    """The objects, among which those `given` come first, and what the report should say of them."""
    settings, notes = read_settings(model, tokenizer, context, elsewhere, SETTINGS not in given)
    rules = rules or CacheRules()
    fixed: dict[str, Any] = {"cache": rules, "start_tokens": list(start_tokens)}
    objects: dict[str, Any] = {SETTINGS: dataclasses.replace(settings, **fixed).to_bytes()}
    if SETTINGS in given:
        notes = []
        if rules != CacheRules():
            own = Settings.from_bytes(given[SETTINGS], "objects")
            given = {**given, SETTINGS: dataclasses.replace(own, **fixed).to_bytes()}
    if tokenizer is not None:
        objects |= tokenizer_objects(tokenizer, chats=not start_tokens)
        chats = tokenizer.chat_template and not start_tokens
        if chats and (spec := getattr(tokenizer, "response_template", None)):
            try:
                content = json.dumps(spec).encode()
                ResponseTemplate(content, tokenizer.backend_tokenizer, "replies will not be parsed")
                objects[RESPONSE_TEMPLATE] = content
            except VkpteError as error:
                notes.append(str(error))
    objects |= given
    if isinstance(source := objects.get(CHAT_TEMPLATE), bytes):
        notes += _try_template(source, settings.special_tokens)
    return objects, notes


def check_dropped(names: Any) -> tuple[str, ...]:
    """The names of the generation settings that a file is to go without."""
    if not isinstance(names, list | tuple):
        raise InputError(f"drop_settings is {names!r:.40}; give a list of names")
    known = vars(transformers.GenerationConfig())
    for name in names:
        if name not in list(known):
            raise InputError(
                f"{name!r:.40} is no field of a generation config, so it cannot be dropped"
            )
    return tuple(names)


def tokenizer_objects(tokenizer: Any, chats: bool = True) -> dict[str, bytes]:
    """The tokenizer, and for a model that `chats`, its templates."""
    templates = tokenizer.chat_template if chats else None
    named = templates if isinstance(templates, dict) else {"default": templates}
    objects = {template_object(name): text.encode() for name, text in named.items() if text}
    return {TOKENIZER: tokenizer.backend_tokenizer.to_str().encode(), **objects}


def template_variables(tokenizer: Any) -> dict[str, str]:
    special = {} if tokenizer is None else tokenizer.special_tokens_map
    return {name: text for name, text in special.items() if isinstance(text, str)}


def _try_template(source: bytes, variables: Mapping[str, str]) -> list[str]:
    """A note if the chat template fails. That is no error, as the file still takes raw prompts."""
    try:
        with contextlib.closing(ChatTemplate(source, variables, "given a greeting")) as template:
            template.render([{"role": "user", "content": "Hello"}])
    except VkpteError as error:
        return [str(error)]
    return []


def read_settings(
    model: Any, tokenizer: Any, context: int, elsewhere: Collection[str] = (), strict: bool = True
) -> tuple[Settings, list[str]]:
    """The settings, and what the user should know of them.

    Args:
        elsewhere: the fields that another of the file's objects applies, or that the user drops.
        strict: refuse a field with which transformers writes other tokens than the file would.
    """
    # transformers keeps any other key that a checkpoint has, and never reads it.
    known = vars(transformers.GenerationConfig())
    config = {
        name: value
        for name, value in vars(model.generation_config).items()
        if value is not None
        and name in known
        and not name.startswith("_")
        and name not in (*_WITHOUT_EFFECT, *elsewhere)
    }
    samples = config.pop("do_sample", False)
    fields: dict[str, Any] = {"temperature": 1.0, "top_k": _TOP_K}
    notes = []
    if "eos_token_id" not in config and getattr(tokenizer, "eos_token_id", None) is not None:
        fields["stop_tokens"] = [tokenizer.eos_token_id]
        notes.append(
            f"generation_config has no eos_token_id, so replies end at {tokenizer.eos_token!r}"
        )
    for name, value in config.items():
        if name in _APPLIED or name == "eos_token_id":
            field = "stop_tokens" if name == "eos_token_id" else name
            if is_valid(field, stored := _stored(field, value)):
                fields[field] = stored
            elif strict:
                raise _refusal(name, value, "is not a valid value")
        elif strict and value != _OFF.get(name, 0):
            raise _refusal(name, value, "changes the model's replies, and vkpte cannot apply it")
    if not samples:
        fields["temperature"] = 0.0
    return Settings(context, special_tokens=template_variables(tokenizer), **fields), notes


def _stored(field: str, value: Any) -> Any:
    """The value in the one form that the file stores, of the several that transformers takes."""
    value = _plain(value)
    if field in ("stop_tokens", "forced_bos_token_id", "forced_eos_token_id", "stop_strings"):
        return value if isinstance(value, list) else [value]
    return min(value, 1) if field == "top_p" and isinstance(value, int | float) else value


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        value = list(value.items())
    return [_plain(item) for item in value] if isinstance(value, list | tuple | range) else value


def _shown(name: str, value: Any) -> str:
    text = " ".join(repr(value).split())
    return f"generation_config's {name}={text if len(text) <= 40 else text[:37] + '...'}"


def _refusal(name: str, value: Any, problem: str) -> InputError:
    return InputError(
        f"{_shown(name, value)} {problem}; take it out of the generation config, or export with "
        f"--drop-setting {name} or --no-cache"
    )
