"""Files that a release wrote run in every later one, and programs written for it still work."""

import json

import pytest

import runtime_shim
from runtime_shim.generation import Generator
from tests.comparing import assert_matches
from tests.compatibility import api, manuals
from tests.compatibility.samples import RELEASES, load_calls
from tests.tasks.judging import label_gap

SAMPLES = sorted(RELEASES.glob("*/*.pte"))


def label(path):
    return f"{path.parent.name}/{path.stem}"


def test_the_samples_are_there():
    assert len(SAMPLES) >= 10 and len(manuals.stored()) >= 10


@pytest.mark.parametrize("path", SAMPLES, ids=label)
def test_a_released_file_gives_eagers_answers(path):
    with runtime_shim.load(path) as program:
        for method, inputs, expected in load_calls(path):
            tolerance = 5e-3 if "fp16" in path.name else 1e-4
            assert_matches(program.run(*inputs, method=method), expected, tolerance)
        if path.stem in ("vision", "inline"):
            assert dict(program.objects) == {"labels": b"cat dog"}


@pytest.mark.parametrize("path", sorted(RELEASES.glob("*/chat.pte")), ids=label)
def test_a_released_language_model_generates(path):
    expected = json.loads(path.with_suffix(".json").read_text())
    with Generator(path) as generator:
        result = generator.generate(expected["prompt"], raw=True, temperature=0, max_tokens=8)
    assert result.tokens == expected["tokens"]


@pytest.mark.parametrize(
    "path", sorted(RELEASES.glob("*/generating/*.pte")), ids=lambda p: f"{p.parts[-3]}/{p.stem}"
)
def test_a_released_model_gives_transformers_tokens(path, vkpte, monkeypatch):
    monkeypatch.chdir(path.parent)
    expected = json.loads(path.with_suffix(".json").read_text())
    reply = vkpte("generate", path, *expected["flags"], "--json")
    assert reply.json["tokens"] == expected["tokens"]


@pytest.mark.parametrize(
    "path", sorted(RELEASES.glob("*/answering/*.pte")), ids=lambda p: f"{p.parts[-3]}/{p.stem}"
)
def test_a_released_file_still_knows_its_task(path, vkpte, monkeypatch):
    monkeypatch.chdir(path.parent)
    expected = json.loads(path.with_suffix(".json").read_text())
    answer = vkpte("run", path, *expected["flags"], "--json").json
    if "embedding" in expected:
        assert answer["embedding"] == pytest.approx(expected["embedding"], abs=1e-4)
    elif "labels" in expected:
        assert label_gap([answer], [expected["labels"]]) < 1e-4
    else:
        assert answer["text"] == expected["text"]


@pytest.mark.parametrize("path", sorted(RELEASES.glob("*/api.json")), ids=label)
def test_a_released_api_still_stands(path):
    """The earlier releases recorded every name by reflection, but promised only the documented."""
    now = api.describe()
    for name, promised in json.loads(path.read_text()).items():
        if "." in name and name not in now:  # A command has no dot, and each is documented.
            continue
        promised = [api.CHANGED.get((name, item), item) for item in promised]
        assert not api.broken(promised, now[name]), name


def _examples_that_todays_manual_lacks():
    today = {manuals.python_of(page.read_text()) for page in manuals.PAGES}
    for path in manuals.stored():
        if (code := path.read_text()) not in today:
            marks = [pytest.mark.slow] * manuals.downloads(code)
            yield pytest.param(path, id=label(path), marks=marks)


@pytest.mark.parametrize("path", list(_examples_that_todays_manual_lacks()))
def test_a_released_manuals_examples_still_run(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(path.read_text(), path, "exec"), {"__name__": "example"})


@pytest.mark.parametrize(
    "now", [["b=1", "a"], ["a"], ["a", "b=2"], ["a", "b=1", "c"], ["a", "*b=1"], ["a", "b=1", "*c"]]
)
def test_a_changed_signature_is_noticed(now):
    assert api.broken(["a", "b=1"], now)
    assert not api.broken(["a", "b=1"], ["a", "b=1", "c=2", "*d=3"])
