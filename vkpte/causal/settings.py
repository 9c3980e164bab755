"""A model's generation config as the file's settings. What cannot be applied is named."""

from collections.abc import Collection, Mapping
from typing import Any

from serialization.extras.generation import Settings, is_valid

# These have the same name and meaning in `Settings`.
_APPLIED = {
    *("temperature", "top_k", "top_p", "top_h", "min_p", "typical_p", "epsilon_cutoff"),
    *("eta_cutoff", "repetition_penalty", "encoder_repetition_penalty", "no_repeat_ngram_size"),
    *("encoder_no_repeat_ngram_size", "sequence_bias", "bad_words_ids", "suppress_tokens"),
    *("begin_suppress_tokens", "min_length", "min_new_tokens", "forced_bos_token_id"),
    *("forced_eos_token_id", "exponential_decay_length_penalty", "remove_invalid_values"),
    *("stop_strings", "max_time"),
}

# These change how transformers works or what else it returns, and none of one prompt's tokens.
_WITHOUT_EFFECT = {
    *("transformers_version", "bos_token_id", "pad_token_id", "decoder_start_token_id"),
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size"),
    *("compile_config", "disable_compile", "continuous_batching_config", "low_memory"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("return_dict_in_generate", "renormalize_logits"),
}

# The values at which a feature that is not applied is off.
_OFF = {
    "num_beams": 1,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "length_penalty": 1,
    "guidance_scale": 1,
}

_LENGTH = "a reply's length is set by --max-tokens"
_REASONS = {
    "max_length": _LENGTH,
    "max_new_tokens": _LENGTH,
    "num_beams": "there is no beam search, so replies will differ from transformers'",
}
_TOP_K = 50
"""What transformers samples from when the config says nothing."""


def read_settings(
    model: Any, tokenizer: Any, context: int, elsewhere: Collection[str] = ()
) -> tuple[Settings, list[str]]:
    """The settings, and a note for each field that is neither in them nor applied `elsewhere`."""
    config = {
        name: value
        for name, value in vars(model.generation_config).items()
        if value is not None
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
            else:
                notes.append(_not_applied(name, value, "it is not a valid value"))
        elif value != _OFF.get(name, 0):
            notes.append(_not_applied(name, value, _REASONS.get(name, "vkpte has no such setting")))
    if not samples:
        fields["temperature"] = 0.0
    special = {} if tokenizer is None else tokenizer.special_tokens_map
    variables = {name: text for name, text in special.items() if isinstance(text, str)}
    return Settings(context, special_tokens=variables, **fields), notes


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


def _not_applied(name: str, value: Any, reason: str) -> str:
    text = " ".join(repr(value).split())
    shown = text if len(text) <= 40 else f"{text[:37]}..."
    return f"generation_config's {name}={shown} is not applied: {reason}"
