"""Detection, segmentation, depth, and embeddings of images, against transformers' pipelines."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import runtime_shim
from serialization import InputError
from tests.tasks import checkpoints
from tests.tasks.judging import embedding_gap, label_gap, object_gap, their_pipeline
from vkpte import pipeline
from vkpte.sources import load_source, media
from vkpte.tasks.images import depth_in, segments_in
from vkpte.tasks.record import TaskRecord

IMAGES = [Image.fromarray(media.image(row, *s)) for row, s in enumerate([(70, 131), (150, 61)])]
IMAGES.append(IMAGES[0].resize((90, 90)))
LABELS = ["a hill", "the sun {0}", "b/w, no?"]


@pytest.fixture
def photo(tmp_path):
    IMAGES[0].save(tmp_path / "in.png")
    return tmp_path / "in.png"


@pytest.mark.parametrize("name", ["detr", pytest.param("rt_detr", marks=pytest.mark.slow)])
def test_objects(name, made, vkpte, photo):
    folder, path = made(name)
    theirs = their_pipeline("object-detection", folder)
    scores = sorted(each["score"] for each in theirs(IMAGES[0], threshold=0.0))
    with pipeline(path) as ours:
        assert object_gap(ours(IMAGES, threshold=0), theirs(IMAGES, threshold=0.0)) < 1e-4
        with pytest.raises(InputError, match="give a score from 0 to 1"):
            ours(IMAGES, threshold=2)
    least, drawn = sum(scores[-2:]) / 2, photo.with_name("out.png")
    answer = vkpte("run", path, "--image", photo, "--threshold", least, "--json", "-o", drawn).json
    assert object_gap([answer], [theirs(IMAGES[0], threshold=least)]) < 1e-4
    assert len(answer["objects"]) == 1 and Image.open(drawn).size == IMAGES[0].size
    assert (np.asarray(Image.open(drawn)) != np.asarray(IMAGES[0])).any()
    assert vkpte("run", path, "--image", photo, "--threshold", 1).out == "No objects.\n"
    assert "named twice" in vkpte("run", path, "--image", photo, "-o", photo).err


def test_a_detector_takes_whatever_its_processor_makes(made):
    folder, path = made("detr")
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    inputs = processor(IMAGES[1], return_tensors="pt")
    inputs["pixel_mask"][:, 40:] = 0
    expected = transformers.AutoModelForObjectDetection.from_pretrained(folder)(**inputs).logits
    with runtime_shim.load(path) as program:
        np.testing.assert_allclose(program.run(**inputs)[0], expected.detach(), atol=1e-4)


def test_segments(made, vkpte, photo):
    folder, path = made("segformer")
    theirs = their_pipeline("image-segmentation", folder)
    with pipeline(path) as ours:
        for answer, expected in zip(ours(IMAGES), theirs(IMAGES), strict=True):
            ids = {each["label"]: each["id"] for each in answer["labels"]}
            assert len(ids) > 2 and ids.keys() == {each["label"] for each in expected}
            for each in expected:
                own = answer["mask"] == ids[each["label"]]
                assert np.sum(own != (np.asarray(each["mask"]) > 0)) <= 1  # A tie.
        mask = ours(photo)["mask"]
    assert "Share" in vkpte("run", path, "--image", photo, "-o", photo.with_name("m.npy")).out
    assert np.array_equal(np.load(photo.with_name("m.npy")), mask[None])
    assert not vkpte("run", path, "--image", photo, "-o", photo.with_name("m.png")).status
    assert Image.open(photo.with_name("m.png")).size == IMAGES[0].size


@pytest.mark.slow
def test_depth(made, vkpte, photo):
    folder, path = made("depth_anything")
    theirs = their_pipeline("depth-estimation", folder)
    with pipeline(path) as ours:
        for answer, expected in zip(ours(IMAGES), theirs(IMAGES), strict=True):
            wanted = expected["predicted_depth"].numpy()
            assert wanted.std() > 0 and answer["depth"].shape == wanted.shape
            assert np.abs(answer["depth"] - wanted).max() < 1e-4 * wanted.max()
        with pytest.raises(InputError, match=r"is resized to a height and a width of .* crop it"):
            ours(IMAGES[0].resize((900, 100)))
    assert "Median" in vkpte("run", path, "--image", photo, "-o", photo.with_name("d.png")).out
    assert Image.open(photo.with_name("d.png")).size == IMAGES[0].size


@pytest.mark.parametrize("size", [(1, 1), (5, 3), (700, 413)])
def test_maps_are_resized_as_torch_does(size):
    values, task = torch.randn(1, 9, 11, 7), TaskRecord(labels=list("abcdefghi"))
    resized = torch.nn.functional.interpolate(values, size, mode="bilinear")[0]
    mask = torch.from_numpy(segments_in({"logits": values[0].numpy()}, task, size)["mask"])
    assert (resized.amax(0) - resized.gather(0, mask[None].long())).max() < 1e-5
    expected = torch.nn.functional.interpolate(values, size, mode="bicubic")[0, 0]
    depth = depth_in({"logits": values[0, 0].numpy()}, task, size)["depth"]
    np.testing.assert_allclose(depth, expected, atol=1e-4)


def test_post_processing_that_differs_costs_the_task(tmp_path, monkeypatch):
    kind = transformers.SegformerImageProcessorPil
    own = kind.post_process_semantic_segmentation
    monkeypatch.setattr(
        kind, own.__name__, lambda *args, **kwargs: [own(*args, **kwargs)[0].flip(0)]
    )
    notes = load_source(checkpoints.segformer(tmp_path), task=True).notes
    assert "no task, so --image gives its outputs by name: post_process_semantic" in notes[-1]


@pytest.mark.slow
def test_a_backbone_embeds(made):
    folder, path = made("backbone")
    expected = their_pipeline("image-feature-extraction", folder, pool=True)(IMAGES)
    with pipeline(path) as ours:
        assert embedding_gap(ours(IMAGES), np.reshape(expected, (len(IMAGES), -1))) < 1e-5


@pytest.mark.parametrize("name", ["clip", pytest.param("siglip", marks=pytest.mark.slow)])
def test_images_and_text(name, made, vkpte, photo):
    folder, path = made(name)
    theirs = their_pipeline("zero-shot-image-classification", folder)
    padding = {"padding": "max_length", "max_length": 64} if name == "siglip" else {"padding": True}
    inputs = theirs.tokenizer(LABELS, **padding, return_tensors="pt")
    with torch.no_grad():
        own = theirs.model(**inputs, **theirs.image_processor(IMAGES, return_tensors="pt"))
    expected = theirs(IMAGES, candidate_labels=LABELS)
    with pipeline(path) as ours:
        assert label_gap(ours(IMAGES, labels=LABELS), expected) < 1e-5
        mixed = ours([LABELS[0], photo, {"text": LABELS[1]}, IMAGES[1], LABELS[2], IMAGES[2]])
        assert embedding_gap(mixed[::2], own.text_embeds.numpy()) < 1e-5
        assert embedding_gap(mixed[1::2], own.image_embeds.numpy()) < 1e-5
        for item, options, cause in [
            ({"text": "a"}, {"labels": ["a"]}, "labels are for images"),
            (photo, {"labels": "ab"}, "list of one or more strings"),
            (photo, {"top_k": 1}, "no labels are given"),
            (photo, {"labels": ["a"], "template": "a"}, "with {} for the label"),
        ]:
            with pytest.raises(InputError, match=cause):
                ours(item, **options)
    flags = [word for label in LABELS for word in ("--label", label)]
    answer = vkpte("run", path, "--image", photo, *flags, "--template", "{}.", "--json").json
    wanted = theirs(IMAGES[0], candidate_labels=LABELS, hypothesis_template="{}.")
    assert label_gap([answer], [wanted]) < 1e-5
    assert len(vkpte("run", path, "--image", photo, "--text", "a", "--json").json) == 2
    assert "can be drawn" in vkpte("run", path, "--image", photo, "-o", photo.with_stem("o")).err


@pytest.mark.slow
def test_audio_with_no_task(made):
    folder, path = made("hearing")
    sound = media.audio(0, 9001, 16000)
    inputs = transformers.AutoFeatureExtractor.from_pretrained(folder)(sound, return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(folder)(**inputs).last_hidden_state[0]
    with pipeline(path) as ours:
        np.testing.assert_allclose(ours(sound)["last_hidden_state"], expected.detach(), atol=1e-4)


@pytest.mark.slow
def test_a_text_and_an_image_with_no_task(vkpte, photo, tmp_path, monkeypatch):
    monkeypatch.setattr("vkpte.sources.tasks.two_towers.has_two_towers", lambda _: False)
    folder, path = checkpoints.clip(tmp_path / "hf"), tmp_path / "m.pte"
    assert "--text and --image gives its outputs" in vkpte("export", folder, "-o", path).err
    theirs = their_pipeline("zero-shot-image-classification", str(folder))
    inputs = theirs.tokenizer(["a hill"], return_token_type_ids=False, return_tensors="pt")
    own = theirs.model(**inputs, **theirs.image_processor(IMAGES[:1], return_tensors="pt"))
    result = vkpte("run", path, "--image", photo, "--text", "a hill", "-o", tmp_path / "o.npz")
    assert "logits_per_image" in result.out
    got = np.load(tmp_path / "o.npz")["logits_per_image"]
    np.testing.assert_allclose(got, own.logits_per_image.detach(), atol=1e-4)
    assert "give --text and --image" in vkpte("run", path, "--image", photo).err
