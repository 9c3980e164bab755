"""A release's files that know their task, each with its flags and the reference's answer."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import soundfile
import transformers
from PIL import Image
from sentence_transformers import SentenceTransformer

from tests.tasks import checkpoints
from vkpte.sources import media

TEXT = "who is it?"


def write(folder):
    folder.mkdir()
    Image.fromarray(media.image(1, 20, 50)).save(folder / "hill.png")
    soundfile.write(folder / "hum.flac", media.audio(0, 8000, 16000), 16000)

    def record(name, flags, answer):
        with tempfile.TemporaryDirectory() as scratch:
            source = str(getattr(checkpoints, name)(Path(scratch, "hf")))
            export = "export", source, "-o", folder / f"{name}.pte", "--no-debug-info"
            subprocess.run([sys.executable, "-m", "vkpte", *export], check=True)
            content = {"flags": flags, **answer(source)}
        (folder / f"{name}.json").write_text(json.dumps(content) + "\n")

    def embed(source):
        return {"embedding": SentenceTransformer(source).encode(TEXT).tolist()}

    def classify(source):
        return {
            "labels": transformers.pipeline("image-classification", source)(
                str(folder / "hill.png")
            )
        }

    def transcribe(source):
        samples, _ = soundfile.read(folder / "hum.flac", dtype="float32")
        return transformers.pipeline("automatic-speech-recognition", source)(samples)

    record("embedding", ["--text", TEXT], embed)
    record("pictures", ["--image", "hill.png"], classify)
    record("speech", ["--audio", "hum.flac"], transcribe)
