"""Files with no task, with a damaged one, or with sizes that cannot be dynamic."""

import json

import numpy as np
import pytest
import torch
import transformers

import runtime_shim
from runtime_shim.generation.text import load_tokenizer
from serialization import FormatError, UnsupportedError
from tests.compatibility.samples import RELEASES
from tests.models.checkpoints import VOCABULARY, bert, save, tokenizer
from tests.tasks.checkpoints import LIMIT, TEXTS
from tests.tasks.judging import label_gap
from vkpte import pipeline
from vkpte.sources import load_source
from vkpte.tasks.record import TASK, TaskRecord


def test_a_file_with_no_task_says_why_and_gives_its_outputs(vkpte, tmp_path):
    model, path = bert("Model"), tmp_path / "m.pte"
    notes = vkpte("export", save(tmp_path / "hf", model, tokenizer()), "-o", path, "--no-check").err
    assert "has no task, so --text gives its outputs" in notes and "no modules.json" in notes
    with pipeline(path) as ours:
        assert (ours.task, ours.takes) == ("", "text")
        for texts, answer in zip(
            [("no",), ("is it", "me?")], ours(["no", ("is it", "me?")]), strict=True
        ):
            expected = model(**tokenizer()(*texts, return_tensors="pt"))
            assert list(answer) == ["last_hidden_state", "pooler_output"]
            for name, array in answer.items():
                np.testing.assert_allclose(array, expected[name][0].detach(), atol=1e-5)
    assert "float32[4, 32]" in vkpte("run", path, "--text", "no", "-o", tmp_path / "out.npz").out
    assert np.load(tmp_path / "out.npz")["pooler_output"].shape == (1, 32)
    assert "has no task; give --text, not --image" in vkpte("run", path, "--image", "a.png").err
    assert "has no task" in vkpte("run", path, "--text", "no", "--top-k", 1).err
    with pytest.raises(UnsupportedError, match="by an earlier release"):
        pipeline(RELEASES / "0.1.0" / "vision.pte")


@pytest.mark.parametrize(
    ("parts", "inputs", "cause"),
    [
        ([], None, "no usable tokenizer"),
        ([tokenizer()], {"input_ids": np.ones((1, 4), int)}, "the file takes input_ids"),
    ],
)
def test_a_task_that_cannot_be_done_is_noted(parts, inputs, cause, tmp_path):
    source = load_source(save(tmp_path, bert(), *parts), inputs=inputs, task=True)
    assert cause in source.notes[-1]
    assert cause in TaskRecord.from_bytes(source.objects[TASK], "m.pte").reason
    assert source.dynamic_shapes is None and ("tokenizer.json" in source.objects) == bool(parts)


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ({"version": 2}, UnsupportedError, "has version 2"),
        ({"name": "depth"}, UnsupportedError, "names the task 'depth'"),
        ({"labels": "abc"}, FormatError, "got `str` - at `..labels`"),
        ({"labels": ["a"]}, FormatError, "1 labels for 3 scores"),
        ({"activation": "relu"}, FormatError, "activation is 'relu'"),
        ({"text": None}, FormatError, "how to prepare the text"),
        ({"text": {"max_tokens": 0}}, FormatError, "text.max_tokens"),
        ({"output": "embedding"}, FormatError, "'embed'"),
        ({"output": "scores"}, FormatError, "needs a batch of 'scores'"),
        ({"name": "token-classification"}, FormatError, "the output 'logits' is"),
    ],
)
def test_a_record_that_does_not_fit_is_refused(changes, error, cause, made, monkeypatch):
    path = made("sentiment")[1]
    with runtime_shim.load(path) as program:
        objects = dict(program.objects)
    objects[TASK] = json.dumps(json.loads(objects[TASK]) | changes).encode()
    monkeypatch.setattr(runtime_shim.Program, "objects", objects)
    with pytest.raises(error, match=cause):
        pipeline(path)


def test_a_tokenizer_whose_template_names_no_token_is_refused():
    content = json.loads(tokenizer().backend_tokenizer.to_str())
    del content["post_processor"]["special_tokens"]["[SEP]"]
    with pytest.raises(FormatError, match=r"'tokenizer\.json' is damaged"):
        load_tokenizer(json.dumps(content).encode(), "m.pte")


def test_sizes_stay_fixed_if_others_do_not_trace(made, vkpte, tmp_path, monkeypatch):
    folder, kind = made("sentiment")[0], transformers.models.bert.modeling_bert.BertPooler
    plain = kind.forward
    monkeypatch.setattr(
        kind, "forward", lambda self, hidden: plain(self, torch.stack(list(hidden)))
    )
    result = vkpte("export", folder, "-o", tmp_path / "m.pte")
    assert "sizes are fixed unless" in result.err and "at test_files.py:" in result.err
    theirs = transformers.pipeline("text-classification", folder, top_k=None)
    with pipeline(tmp_path / "m.pte") as ours:
        assert ours.program.signature().inputs[0].shape == (1, LIMIT)
        assert label_gap(ours(TEXTS), theirs(TEXTS)) < 1e-5


def test_a_tokenizer_that_needs_more_than_text_costs_only_the_task(tmp_path):
    layout = transformers.LayoutLMv2Tokenizer({t: at for at, t in enumerate(VOCABULARY)})
    source = load_source(save(tmp_path, bert(), layout), task=True)
    assert "fails on a plain sample" in source.notes[-1]
    assert list(source.inputs) == ["input_ids", "attention_mask"]
