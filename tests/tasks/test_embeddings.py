"""Sentence embeddings, against sentence-transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import runtime_shim
from serialization import InputError
from tests.comparing import assert_within
from tests.language import tiny
from tests.models.apart import padded_tokens
from tests.models.checkpoints import save
from tests.tasks import checkpoints
from tests.tasks.checkpoints import LIMIT, LONG, TEXTS
from tests.tasks.judging import embedding_gap
from vkpte import InputNote, pipeline
from vkpte.sources import load_source
from vkpte.tasks.record import TASK, TaskRecord

pytestmark = pytest.mark.filterwarnings("error::vkpte.InputNote")


def reference(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder))


def test_a_list_is_batched_and_keeps_its_order(made, monkeypatch):
    folder, path = made("embedding")
    texts, theirs = [f"{text} {letter}" for letter in "ab" for text in TEXTS], reference(folder)
    with pipeline(path) as ours:
        batches, run = [], ours.program.run
        monkeypatch.setattr(
            ours.program, "run", lambda **kw: batches.append(len(kw["input_ids"])) or run(**kw)
        )
        assert embedding_gap(ours(texts), theirs.encode(texts)) < 1e-5
        assert batches == [8, 4]
        assert embedding_gap([ours("")], theirs.encode([""])) < 1e-5
        assert ours([]) == []


def test_a_prompt_and_a_long_text(made):
    folder, path = made("embedding")
    theirs = reference(folder)
    with pipeline(path) as ours:
        expected = theirs.encode(TEXTS, prompt_name="query")
        assert embedding_gap(ours(TEXTS, prompt_name="query"), expected) < 1e-5
        with pytest.warns(InputNote, match="item 2 has 65 tokens, and is cut to 30, the model's"):
            assert embedding_gap(ours(["no", LONG]), theirs.encode(["no", LONG])) < 1e-5
        with pytest.raises(InputError, match=r"'passage'; choose from .*query"):
            ours("no", prompt_name="passage")
        with pytest.raises(InputError, match="is a pair"):
            ours(("no", "yes"))


def test_forward_keeps_its_inputs_and_outputs_and_shares_its_weights(made, vkpte):
    folder, path = made("embedding")
    tokens = padded_tokens(1, LIMIT, 50)
    with runtime_shim.load(path) as program, torch.no_grad():
        hidden, pooled = program.run(*tokens.values())
        assert_within(
            [hidden, pooled], transformers.AutoModel.from_pretrained(folder)(**tokens), 1e-4
        )
    weights = vkpte("inspect", path, "--json").json["weights"]["items"]
    users = {tuple(weight["names"]): weight["methods"] for weight in weights}
    assert users["embeddings.word_embeddings.weight",] == ["embed", "forward"]


def test_the_command_prints_writes_and_compares_embeddings(made, vkpte, tmp_path):
    folder, path = made("embedding")
    expected = reference(folder).encode(["no", "yes"])
    answer = vkpte("run", path, "--text", "no", "--json").json
    assert embedding_gap([answer], expected[:1]) < 1e-5
    result = vkpte("run", path, "--text", "no", "--text", "yes", "-o", tmp_path / "e.npy")
    assert result.out.splitlines()[-1].split()[:2] == ["yes", "12"]
    np.testing.assert_allclose(np.load(tmp_path / "e.npy"), expected, atol=1e-5)
    np.savez(tmp_path / "in.npz", **padded_tokens(2, 8, 50))
    result = vkpte("compare", folder, path, "-i", tmp_path / "in.npz", "--method", "embed")
    assert result.status == 0, result.out + result.err


def test_the_other_modules_and_a_prompt_that_is_not_pooled(vkpte, tmp_path):
    from sentence_transformers.sentence_transformer import modules

    modes = "mean_sqrt_len_tokens", "weightedmean", "lasttoken"
    norm = modules.LayerNorm(20)
    torch.nn.init.normal_(norm.norm.weight)
    dense = modules.Dense(96, 20, False, torch.nn.GELU(), use_residual=True)
    later = modules.Pooling(32, modes, include_prompt=False), modules.Dropout(), dense, norm
    prompts = {"prompts": {"query": "q. ", "other": "o. "}, "default_prompt_name": "query"}
    folder = checkpoints.sentences(tmp_path / "hf", *later, **prompts, truncate_dim=16)
    result = vkpte("export", folder, "-o", tmp_path / "m.pte", "--json")
    assert not result.json["cpu_operators"]
    assert "only the default one is stored" in result.err
    with pipeline(tmp_path / "m.pte") as ours:
        assert embedding_gap(ours(TEXTS), reference(folder).encode(TEXTS)) < 1e-4


def write_older_modules(folder, **pooling):
    steps = [("Transformer", ""), ("Pooling", "1_Pooling")]
    listed = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for at, (kind, path) in enumerate(steps)
    ]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))


@pytest.mark.slow
def test_a_decoder_embeds_without_its_cache_and_keeps_its_logits(vkpte, tmp_path):
    tokenizer, path = tiny.tokenizer(), tmp_path / "m.pte"
    tokenizer.pad_token, tokenizer.padding_side, tokenizer.chat_template = "<|end|>", "left", None
    folder = save(tmp_path / "hf", tiny.model("qwen3", num_hidden_layers=1), tokenizer)
    modes = {"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}
    write_older_modules(folder, word_embedding_dimension=64, **modes)
    settings = {"max_seq_length": 64, "do_lower_case": True}
    (folder / "sentence_bert_config.json").write_text(json.dumps(settings))
    assert vkpte("export", folder, "-o", path).status == 0
    texts = list(filter(None, TEXTS))
    with pipeline(path) as ours:
        assert embedding_gap(ours(texts), reference(folder).encode(texts)) < 1e-4
        assert [spec.name for spec in ours.program.signature().outputs] == ["logits"]
        with pytest.raises(InputError, match="has no tokens"):
            ours("")


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("modules.json", ".Normalize", ".LSTM", "goes on with LSTM"),
        ("modules.json", "[", "", "modules.json cannot be read"),
        ("1_Pooling/config.json", '"max"', '"median"', "pooling mode 'median'"),
        ("1_Pooling/config.json", "{", '{"sharpen": 2,', "sets sharpen to 2"),
        ("1_Pooling/config.json", '"max",', "", "modules do not fit"),
        ("2_Dense/config.json", "torch.nn", "mine", "not one of torch.nn"),
        ("2_Dense/config.json", "12", "13", "cannot load the weights of 2_Dense"),
    ],
)
def test_a_step_that_is_not_handled_costs_the_task(name, old, new, cause, made, tmp_path):
    folder = shutil.copytree(made("embedding")[0], tmp_path / "hf")
    (folder / name).write_text((folder / name).read_text().replace(old, new, 1))
    source = load_source(folder, task=True)
    assert cause in TaskRecord.from_bytes(source.objects[TASK], "m.pte").reason
    assert cause in source.notes[-1]
    assert source.embedder is None and "no task, so --text gives its outputs" in source.notes[-1]
