"""Replies that are held to a JSON schema."""

import json
import sys

import jsonschema
import pytest

from runtime_shim.generation import Generator
from serialization import InputError, UnsupportedError

WORD = {"type": "string", "maxLength": 3}


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


SCHEMAS = [
    record(a=WORD, n={"type": "integer", "minimum": -5, "maximum": 120}),
    {"type": "array", "items": {"enum": ["é", 1.5, None]}, "minItems": 1, "maxItems": 4},
    record(b={"anyOf": [{"type": "boolean"}, record(c={"type": "string", "pattern": "^[a-c]x$"})]}),
    {"$defs": {"day": {"type": "string", "format": "date"}}, "$ref": "#/$defs/day"},
]


@pytest.fixture(scope="module")
def generator(chat):
    with Generator(chat) as opened:
        yield opened


def assert_meets(reply, schema):
    assert reply.stop == "end"
    jsonschema.validate(json.loads(reply.text), schema)


@pytest.mark.parametrize("count", [3, pytest.param(50, marks=pytest.mark.slow)])
@pytest.mark.parametrize("schema", SCHEMAS)
def test_a_random_models_samples_are_valid(generator, schema, count):
    options = {"raw": True, "temperature": 3.0, "schema": schema}
    replies = [generator.generate("a", seed=seed, **options) for seed in range(count)]
    for reply in replies:
        assert_meets(reply, schema)
    assert len({reply.text for reply in replies}) > 1


def test_it_holds_with_beams_and_against_other_settings(generator, monkeypatch):
    assert_meets(generator.generate("a", schema=SCHEMAS[2], num_beams=3), SCHEMAS[2])
    monkeypatch.setitem(vars(generator.settings), "no_repeat_ngram_size", 1)
    monkeypatch.setitem(vars(generator.settings), "min_new_tokens", 60)
    assert_meets(generator.generate("a", schema=SCHEMAS[0]), SCHEMAS[0])


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ("{}", "a schema is a dict"),
        ({"enum": [object()]}, "is not JSON"),
        ({"type": "thing"}, "cannot be used"),
        ({"type": "array", "uniqueItems": True}, "cannot be used: .*uniqueItems"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "cannot be used"),
    ],
)
def test_a_schema_that_cannot_be_kept_is_refused_at_once(generator, schema, words):
    with pytest.raises(InputError, match=words):
        generator.stream("a", schema=schema)


def test_the_extra_is_named(generator, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(UnsupportedError, match=r"\[schema\] extra"):
        generator.stream("a", schema={})


def test_the_command(chat, vkpte, tmp_path):
    (path := tmp_path / "schema.json").write_text(json.dumps(SCHEMAS[1]))
    jsonschema.validate(vkpte("generate", chat, "-p", "a", "--schema", path).json, SCHEMAS[1])
    path.write_text("{")
    assert "is not JSON" in vkpte("generate", chat, "-p", "a", "--schema", path).err
