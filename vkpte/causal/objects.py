"""The tokenizer, chat template and generation settings, as the objects of a .pte."""

import contextlib
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from runtime_shim.generation.chat_template import ChatTemplate
from serialization import VkpteError
from serialization.extras.generation import (
    CHAT_TEMPLATE,
    SETTINGS,
    TOKENIZER,
    CacheRules,
    Settings,
    template_object,
)
from vkpte.causal.settings import read_settings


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
        objects[TOKENIZER] = tokenizer.backend_tokenizer.to_str().encode()
        templates = None if start_tokens else tokenizer.chat_template
        named = templates if isinstance(templates, dict) else {"default": templates}
        objects |= {template_object(name): text.encode() for name, text in named.items() if text}
    objects |= given
    if isinstance(source := objects.get(CHAT_TEMPLATE), bytes):
        notes += _try_template(source, settings.special_tokens)
    return objects, notes


def _try_template(source: bytes, variables: Mapping[str, str]) -> list[str]:
    """A note if the chat template fails. That is no error, as the file still takes raw prompts."""
    try:
        with contextlib.closing(ChatTemplate(source, variables, "given a greeting")) as template:
            template.render([{"role": "user", "content": "Hello"}])
    except VkpteError as error:
        return [str(error)]
    return []
