"""Pretrained models, exported with no options, against the libraries that their users know."""

import shutil
import subprocess

import numpy as np
import pytest
import soundfile
import torch
import transformers
from PIL import Image

from tests.tasks.judging import embedding_gap, entity_gap, label_gap, object_gap, their_pipeline
from vkpte import InputNote, pipeline, read_audio
from vkpte.sources import media

pytestmark = pytest.mark.slow

TEXTS = [
    "I loved every minute of it!",
    "",
    "Wolfgang Schäuble flew from São Paulo to 東京 for Hugging Face.",
    "  A dull,\tlifeless film.\n",
    media.passage(0, 30),
]
LONG = "Angela Merkel wrote this in Berlin. " + media.passage(1, 500)


@pytest.fixture
def exported(vkpte, tmp_path):
    def export(name):
        result = vkpte("export", name, "-o", tmp_path / "m.pte", "--json")
        assert result.json["check"]["checked"] and not result.json["cpu_operators"]
        return pipeline(tmp_path / "m.pte")

    return export


@pytest.mark.parametrize("name", ["all-MiniLM-L6-v2", "all-mpnet-base-v2"])
def test_embeddings(name, exported):
    from sentence_transformers import SentenceTransformer

    name = f"sentence-transformers/{name}"
    theirs = SentenceTransformer(name)
    with exported(name) as ours:
        assert embedding_gap(ours(TEXTS), theirs.encode(TEXTS)) < 1e-4
        with pytest.warns(InputNote, match=f"cut to {theirs.max_seq_length}, the model's limit"):
            assert embedding_gap(ours([LONG]), theirs.encode([LONG])) < 1e-4


def test_sentiment(exported):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    theirs = transformers.pipeline("text-classification", name, top_k=None, truncation=True)
    with exported(name) as ours:
        assert label_gap(ours([*TEXTS, LONG], truncation=True), theirs([*TEXTS, LONG])) < 1e-4


def test_entities(exported):
    name = "dslim/bert-base-NER"
    theirs = transformers.pipeline("token-classification", name)
    with exported(name) as ours:
        for way in "none", "simple", "first", "max", "average":
            expected = theirs(TEXTS, aggregation_strategy=way)
            assert entity_gap(ours(TEXTS, aggregation=way), expected) < 1e-4
        with pytest.warns(InputNote, match="cut to 512"):
            assert entity_gap(ours([LONG]), theirs([LONG])) < 1e-4


def test_reranking(exported):
    from sentence_transformers import CrossEncoder

    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How many people live in Berlin?"
    passages = ["Berlin has 3,520,031 registered inhabitants.", "Berlin is a large city.", LONG]
    pairs = [(query, passage) for passage in passages]
    expected = [
        [{"label": "LABEL_0", "score": score}] for score in CrossEncoder(name).predict(pairs)
    ]
    with exported(name) as ours, pytest.warns(InputNote, match="cut to 512"):
        assert label_gap(ours(pairs), expected) < 1e-4


@pytest.mark.parametrize("name", ["microsoft/resnet-50", "timm/resnet18.a1_in1k"])
def test_pictures(name, exported, tmp_path):
    from sklearn.datasets import load_sample_images

    if name.startswith("timm"):
        pytest.importorskip("timm")
    temple, flower = map(Image.fromarray, load_sample_images().images)
    turned = Image.Exif()
    turned[0x0112] = 6
    temple.save(tmp_path / "turned.jpg", exif=turned)
    for mode, picture in ("RGBA", temple), ("L", flower), ("P", flower):
        picture.convert(mode).save(tmp_path / f"{mode}.png")
    paths = sorted(map(str, tmp_path.iterdir()))
    theirs = their_pipeline("image-classification", name)
    with exported(name) as ours:
        assert label_gap(ours(paths, top_k=5), theirs(paths)) < 1e-4


def photographs():
    """A wide one and a tall one."""
    from sklearn.datasets import load_sample_images

    temple, flower = map(Image.fromarray, load_sample_images().images)
    return [temple, flower.crop((170, 0, 470, 427))]


def test_objects(exported):
    pytest.importorskip("timm")
    name, images = "facebook/detr-resnet-50", photographs()
    expected = their_pipeline("object-detection", name)(images, threshold=0.2)
    with exported(name) as ours:
        assert object_gap(ours(images, threshold=0.2), expected) < 1e-3


def test_image_embeddings(exported):
    name, images = "facebook/dinov2-small", photographs()
    expected = their_pipeline("image-feature-extraction", name, pool=True)(images)
    with exported(name) as ours:
        assert embedding_gap(ours(images), np.reshape(expected, (2, -1))) < 1e-3


def test_images_and_text(exported):
    name, images = "google/siglip-base-patch16-224", photographs()
    labels = ["a Chinese temple", "an orange flower", "a B/W café <sign>, isn't it?"]
    theirs = their_pipeline("zero-shot-image-classification", name)
    inputs = theirs.tokenizer(labels, padding="max_length", return_tensors="pt")
    with torch.no_grad():
        own = theirs.model(**inputs, **theirs.image_processor(images, return_tensors="pt"))
    with exported(name) as ours:
        assert (
            label_gap(ours(images, labels=labels), theirs(images, candidate_labels=labels)) < 1e-4
        )
        expected = torch.cat([own.text_embeds, own.image_embeds]).numpy()
        assert embedding_gap(ours([*labels, *images]), expected) < 1e-4


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng makes the speech")
@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="transformers reads sounds with ffmpeg")
def test_speech(exported, tmp_path):
    """The words are ones that the model hears clearly. ffmpeg's resampling can tip a doubt."""
    name, words = "facebook/wav2vec2-base-960h", "I think that she will come back in the morning"
    subprocess.run(
        ["espeak-ng", "-v", "en-us", "-s", "130", "-w", tmp_path / "said.wav", words], check=True
    )
    theirs = transformers.pipeline("automatic-speech-recognition", name)
    with exported(name) as ours:
        sound = read_audio(tmp_path / "said.wav", 16000)
        assert ours(sound) == theirs(sound) == {"text": words.upper()}
        stereo = read_audio(tmp_path / "said.wav", 44100)[:, None] * [0.8, 0.4]
        for kind in "wav", "flac", "mp3":
            soundfile.write(path := tmp_path / f"stereo.{kind}", stereo, 44100)
            assert ours(path) == theirs(str(path))
