"""Files that a release wrote run in every later one, and programs written for it still work."""

import json

import numpy as np
import pytest
import soundfile

import runtime_shim
from runtime_shim.generation import Generator
from tests.comparing import assert_matches
from tests.compatibility import api, manuals
from tests.compatibility.samples import RELEASES, flags_of, load_calls, load_record, resume
from tests.tasks.judging import label_gap, object_gap


def label(path):
    return f"{path.parent.name}/{path.stem}"


def each(pattern):
    """Runs a test on these files of every release."""
    paths = sorted(RELEASES.glob(f"*/{pattern}"))
    assert paths, pattern
    names = [f"{path.relative_to(RELEASES).parts[0]}/{path.stem}" for path in paths]
    return pytest.mark.parametrize("path", paths, ids=names)


def test_the_samples_are_there():
    assert len(list(RELEASES.glob("*/*.pte"))) >= 10 and len(manuals.stored()) >= 10
    assert (RELEASES.parent / "plans/version-1.plan").exists()


@each("*.pte")
def test_a_released_file_gives_eagers_answers(path):
    with runtime_shim.load(path) as program:
        for method, inputs, expected in load_calls(path):
            tolerance = 5e-3 if "fp16" in path.name else 1e-4
            assert_matches(program.run(*inputs, method=method), expected, tolerance)
        if path.stem in ("vision", "inline"):
            assert dict(program.objects) == {"labels": b"cat dog"}


@each("chat.pte")
def test_a_released_language_model_generates(path):
    expected = load_record(path)
    with Generator(path) as generator:
        result = generator.generate(expected["prompt"], raw=True, temperature=0, max_tokens=8)
    assert result.tokens == expected["tokens"]


@each("generating/*.pte")
def test_a_released_model_gives_transformers_tokens(path, vkpte, monkeypatch, tmp_path):
    monkeypatch.chdir(path.parent)
    reply = vkpte("generate", path, *flags_of(path, tmp_path), "--json")
    assert reply.json["tokens"] == load_record(path)["tokens"]


@each("generating/*.conversation")
def test_a_released_conversation_goes_on(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    reply, expected = resume(path, path), load_record(path)
    assert reply.tokens == expected["tokens"]
    assert reply.cached_tokens >= expected["cached_tokens"]


@each("answering/*.pte")
def test_a_released_file_still_knows_its_task(path, vkpte, monkeypatch, tmp_path):
    monkeypatch.chdir(path.parent)
    answer = vkpte("run", path, *flags_of(path, tmp_path), "--json").json
    match expected := load_record(path):
        case {"embedding": embedding}:
            assert answer["embedding"] == pytest.approx(embedding, abs=1e-4)
        case {"labels": labels}:
            assert label_gap([answer], [labels]) < 1e-4
        case {"objects": objects}:
            assert object_gap([answer], [objects]) < 1e-4
        case {"values": values, "output": name}:
            file = tmp_path / name
            written = np.load(file) if file.suffix == ".npy" else soundfile.read(file)[0]
            np.testing.assert_allclose(written.squeeze(), np.squeeze(values), atol=2e-4)
        case _:
            assert answer["text"] == expected["text"]


@each("api.json")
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
