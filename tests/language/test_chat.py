"""Markers, messages and named templates go in and out as they do in transformers."""

import contextlib

import numpy as np
import pytest

from runtime_shim.generation import Generator
from runtime_shim.generation.text import Codec
from serialization import InputError
from serialization.extras.generation import SETTINGS, Settings
from tests.language import tiny
from vkpte.causal import export_causal
from vkpte.causal.objects import generation_objects

THINK, CALL = "<|think|>", "<|call|>"
SAID = f"{THINK}the tide{THINK}{CALL}tide(3){CALL}"
USER = {"role": "user", "content": "Hello"}
TOOLS = [{"type": "function", "function": {"name": "tide"}}]
EVERYTHING = "{{ messages | tojson(sort_keys=true) }}{{ tools | tojson }}{{ documents | tojson }}"
MODEL = tiny.model(vocab_size=tiny.VOCABULARY + 2, num_hidden_layers=1)


def tokenizer_with(template=tiny.TEMPLATE):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([THINK, CALL], special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def ours(tokenizer, turns, **variables):
    objects, _ = generation_objects(MODEL, tokenizer, 64, {})
    settings = Settings.from_bytes(objects[SETTINGS], "the test")
    with contextlib.closing(Codec(objects, settings, "the test")) as codec:
        return codec.encode_chat(turns, variables)


def theirs(tokenizer, turns, **variables):
    options = {"add_generation_prompt": True, "return_dict": False}
    return tokenizer.apply_chat_template(turns, **options, **variables)


def test_a_reply_keeps_its_markers_and_loses_only_its_frame(tmp_path):
    tokenizer = tokenizer_with()
    export_causal(MODEL, tokenizer, tmp_path / "m.pte", max_context=64, forward=False)
    script = iter([tiny.START, *tokenizer.encode(SAID), tiny.END])

    def force(_, logits):
        logits[:] = -np.inf
        logits[next(script)] = 0

    with Generator(tmp_path / "m.pte") as generator:
        reply = generator.generate("Hello", logits_processor=force)
        assert reply.text == generator.text_of(reply.tokens) == SAID


def test_an_assistants_turn_keeps_its_markers_but_cannot_end_itself():
    tokenizer = tokenizer_with()
    turns = [USER, {"role": "assistant", "content": SAID}, USER]
    assert ours(tokenizer, turns) == theirs(tokenizer, turns)
    turns[1]["content"] += "<|end|>"
    assert ours(tokenizer, turns).count(tiny.END) == len(turns)


def test_no_other_text_can_write_a_special_token():
    tokenizer = tokenizer_with(EVERYTHING)
    call = {"function": {"name": CALL, "arguments": {CALL: [CALL]}}}
    turns = [
        {"role": "user", "content": SAID, "name": CALL},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": SAID},
    ]
    variables = {"tools": [call], "documents": [{"text": SAID}]}
    ids = ours(tokenizer, turns, **variables)
    assert max(ids) < tiny.START
    assert tokenizer.decode(ids) == theirs(tokenizer, turns, tokenize=False, **variables)
    halves = [{"type": "text", "text": half} for half in (CALL[:4], CALL[4:])]
    assert max(ours(tokenizer_with(), [USER | {"content": halves}])) == tiny.END


def test_null_keys_and_reasoning_reach_the_template_as_in_transformers():
    tokenizer = tokenizer_with(EVERYTHING)
    turns = [
        USER | {"name": None},
        {"role": "assistant", "content": "Hi", "tool_calls": None, "reasoning": THINK},
        {"role": "assistant", "content": None, "tool_calls": TOOLS},
    ]
    assert ours(tokenizer, turns) == theirs(tokenizer, turns)


@pytest.mark.parametrize("variables", [{}, {"tools": TOOLS}, {"chat_template": "rag"}])
def test_the_named_template_is_the_one_that_transformers_picks(variables):
    templates = {name: name + EVERYTHING for name in ("default", "tool_use", "rag")}
    tokenizer = tokenizer_with(templates)
    assert ours(tokenizer, [USER], **variables) == theirs(tokenizer, [USER], **variables)


def test_named_templates_without_a_default_are_listed():
    with pytest.raises(InputError, match=r"no chat template named 'default'.*: rag"):
        ours(tokenizer_with({"rag": EVERYTHING}), [USER])


def test_a_template_that_reads_only_parts_gets_the_text():
    tokenizer = tokenizer_with("{% for p in messages[0].content %}{{ p.text }}{% endfor %}")
    assert ours(tokenizer, [USER]) == tokenizer.encode("Hello")
