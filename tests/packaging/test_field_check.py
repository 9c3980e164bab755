"""The bundle for a bare machine, with small models."""

import json
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from scripts import field_check, make_field_check


@pytest.fixture(autouse=True)
def _small_models(monkeypatch):
    llama = {"num_hidden_layers": 2, "hidden_size": 192, "num_attention_heads": 3}
    llama |= {"intermediate_size": 256, "vocab_size": 512}
    resnet = {"depths": [1], "hidden_sizes": [64], "embedding_size": 16}
    monkeypatch.setattr(make_field_check, "LLAMA", make_field_check.LLAMA | llama)
    monkeypatch.setattr(make_field_check, "RESNET", make_field_check.RESNET | resnet)


def test_a_model_is_held_against_its_known_answer(tmp_path):
    make_field_check.write_resnet(tmp_path)
    assert field_check.resnet(tmp_path)["right"]
    known = dict(np.load(tmp_path / "resnet.npz"))
    np.savez(tmp_path / "resnet.npz", **known | {"logits": known["logits"] * 1.01})
    assert not field_check.resnet(tmp_path)["right"]


def test_a_machine_without_a_compiler_is_not_wrong(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("VKPTE_CACHE", str(tmp_path))
    outcome = field_check.c_player(tmp_path)
    assert outcome["right"] and "cmake" in outcome["left_out"]


@pytest.mark.slow
def test_the_c_player_is_held_against_the_known_answers(tmp_path):
    make_field_check.write_language_model(tmp_path)
    make_field_check.write_resnet(tmp_path)
    outcome = field_check.c_player(tmp_path)
    assert outcome["right"] and outcome["resnet_ms"] > 0
    known = dict(np.load(tmp_path / "language.npz"))
    known["logits"][-1] *= 1.01
    np.savez(tmp_path / "language.npz", **known)
    assert not field_check.c_player(tmp_path)["right"]


@pytest.mark.slow
def test_the_bundle_runs_with_nothing_installed(tmp_path):
    path = tmp_path / "check.pyz"
    make_field_check.write_bundle(path, "{}.{}".format(*sys.version_info), [])
    assert not any("/torch/" in name for name in zipfile.ZipFile(path).namelist())
    command = [sys.executable, "-I", "-S", path, "--json", "--only", "stores"]
    done = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=True)
    parts = json.loads(done.stdout)
    assert {name: part["right"] for name, part in parts.items()} == dict.fromkeys(
        ["doctor", "language_model", "resnet", "c_player"], True
    )
    assert parts["language_model"]["decode_tokens_per_second"] > 0
    assert parts["c_player"]["decode_tokens_per_second"] > 0
