"""A release's files for `vkpte run`, each with its flags and the reference's answer."""

import tempfile
from pathlib import Path

import numpy as np
import soundfile
import transformers
from PIL import Image
from sentence_transformers import SentenceTransformer

from tests.compatibility.samples import save_record
from tests.language import sweeps
from tests.tasks import checkpoints
from tests.tasks.judging import their_pipeline
from vkpte.sources import media

TEXT, LABELS = "who is it?", ["a hill", "the sun"]


def write(folder):
    folder.mkdir()
    picture = Image.fromarray(media.image(1, 20, 50))
    picture.save(folder / "hill.png")
    soundfile.write(folder / "hum.flac", media.audio(0, 8000, 16000), 16000)
    sound, _ = soundfile.read(folder / "hum.flac", dtype="float32")

    def record(name, flags, answer, **more):
        with tempfile.TemporaryDirectory() as scratch:
            source = str(getattr(checkpoints, name)(Path(scratch, "hf")))
            report, said = sweeps.export(source, "-o", folder / f"{name}.pte", "--no-debug-info")
            assert report, said
            save_record(folder / name, flags=flags, **answer(source), **more)

    def embed(source):
        return {"embedding": SentenceTransformer(source).encode(TEXT).tolist()}

    def transcribe(source):
        return transformers.pipeline("automatic-speech-recognition", source)(sound)

    def speak(source):
        return {"values": transformers.pipeline("text-to-audio", source)(TEXT)["audio"].tolist()}

    def classify(source):
        return {"labels": their_pipeline("image-classification", source)(picture)}

    def match(source):
        theirs = their_pipeline("zero-shot-image-classification", source)
        return {"labels": theirs(picture, candidate_labels=LABELS)}

    def embed_image(source):
        theirs = their_pipeline("image-feature-extraction", source, pool=True)
        return {"embedding": np.ravel(theirs(picture)).tolist()}

    def detect(source):
        return {"objects": their_pipeline("object-detection", source)(picture, threshold=0)}

    def segment(source):
        theirs = their_pipeline("image-segmentation", source)
        ids = {label: id for id, label in theirs.model.config.id2label.items()}
        mask = sum(ids[each["label"]] * (np.asarray(each["mask"]) > 0) for each in theirs(picture))
        return {"values": mask.tolist()}

    def measure(source):
        theirs = their_pipeline("depth-estimation", source)
        return {"values": theirs(picture)["predicted_depth"].tolist()}

    image = ["--image", "hill.png"]
    record("embedding", ["--text", TEXT], embed)
    record("speech", ["--audio", "hum.flac"], transcribe)
    record("speaking", ["--text", TEXT], speak, output="speech.wav")
    record("pictures", image, classify)
    record("clip", [*image, *(word for label in LABELS for word in ("--label", label))], match)
    record("backbone", image, embed_image)
    record("detr", [*image, "--threshold", 0], detect, output="boxes.png")
    record("rt_detr", [*image, "--threshold", 0], detect)
    record("segformer", image, segment, output="mask.npy")
    record("depth_anything", image, measure, output="depth.npy")
