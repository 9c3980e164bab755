"""Images as people have them, against transformers' own loading and image processors."""

import dataclasses
import sys

import numpy as np
import pillow_heif
import pytest
import transformers
from PIL import Image
from transformers.image_utils import load_image

from runtime_shim.media.images import ImageSteps
from runtime_shim.notes import InputNote
from serialization import ExportError, FileError, FormatError, InputError, UnsupportedError
from serialization.io.records import from_json
from vkpte import read_image
from vkpte.sources import media
from vkpte.sources.image_steps import image_steps

PHOTO = Image.fromarray(media.image(0, 75, 102))
STEPS = ImageSteps([8, 8], [10], [1.0] * 3, [0.0] * 3)
SQUARE = {"height": 24, "width": 24}
PROCESSORS = {
    "ViT": {"size": {"height": 24, "width": 32}},
    "ConvNext": {"size": {"shortest_edge": 24}, "crop_pct": 0.8},
    "CLIP": {"size": {"shortest_edge": 27}, "crop_size": SQUARE},
    "DeiT": {"size": {"height": 19, "width": 31}, "crop_size": SQUARE},
    "Levit": {"size": {"shortest_edge": 24}, "crop_size": SQUARE},
    "PoolFormer": {"size": {"shortest_edge": 24}, "crop_size": SQUARE},
    "MobileViT": {"size": {"shortest_edge": 30}, "crop_size": SQUARE},
    "EfficientNet": {"size": SQUARE, "rescale_offset": True},
}


def processor(name, **settings):
    return getattr(transformers, f"{name}ImageProcessorPil")(**PROCESSORS[name] | settings)


def assert_same(steps, real, path):
    expected = real(images=load_image(str(path)), return_tensors="np")["pixel_values"][0]
    got = steps.apply(path)
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", PROCESSORS)
def test_steps_equal_the_processor(name, tmp_path):
    PHOTO.save(tmp_path / "p.png")
    steps = from_json(ImageSteps, dataclasses.asdict(image_steps(processor(name))), "it")
    assert_same(steps, processor(name), tmp_path / "p.png")


def test_every_kind_of_picture(tmp_path):
    steps = image_steps(real := processor("ConvNext"))
    for mode in ("L", "1", "LA", "P"):
        PHOTO.convert(mode).save(tmp_path / f"{mode}.png")
    PHOTO.convert("P").save(tmp_path / "clear.gif", transparency=3)
    PHOTO.convert("CMYK").save(tmp_path / "print.jpg")
    Image.merge("RGBA", [*PHOTO.split(), PHOTO.convert("L")]).save(tmp_path / "alpha.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    PHOTO.save(tmp_path / "turned.jpg", exif=exif)
    for path in tmp_path.iterdir():
        assert_same(steps, real, path)
    assert np.array_equal(steps.apply(np.asarray(PHOTO)), steps.apply(PHOTO))


def test_a_phones_heic_comes_out_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    pillow_heif.from_pillow(PHOTO).save(
        tmp_path / "p.heic", exif=exif.tobytes(), quality=-1, chroma=444
    )
    expected = np.asarray(PHOTO.transpose(Image.Transpose.ROTATE_270))
    np.testing.assert_allclose(np.asarray(read_image(tmp_path / "p.heic")), expected, atol=3)
    (tmp_path / "cut.heic").write_bytes((tmp_path / "p.heic").read_bytes()[:2000])
    with pytest.raises(FormatError, match=r"cut\.heic"):
        read_image(tmp_path / "cut.heic")


def test_16_bit_greys_are_scaled(tmp_path):
    grey = np.asarray(PHOTO.convert("L"))
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    with pytest.warns(InputNote, match="16-bit"):
        assert np.array_equal(STEPS.apply(tmp_path / "deep.png"), STEPS.apply(grey))


def test_a_processor_that_does_more_is_refused():
    with pytest.raises(ExportError, match="depends on the image"):
        image_steps(processor("CLIP", do_center_crop=False))
    padded = processor("ViT", do_pad=True, pad_size={"height": 40, "width": 40})
    with pytest.raises(ExportError, match="does more than resize"):
        image_steps(padded)


def test_bad_pictures_are_named(tmp_path):
    PHOTO.save(tmp_path / "whole.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "whole.png").read_bytes()[:3000])
    (tmp_path / "empty.png").touch()
    (tmp_path / "text.png").write_text("no image")
    for item, kind, message in [
        (tmp_path / "cut.png", FormatError, "cut.png is damaged or cut short"),
        (tmp_path / "empty.png", FormatError, "empty.png: the file is empty"),
        (tmp_path / "text.png", FormatError, "text.png: not an image"),
        (tmp_path / "absent.png", FileError, "absent.png: cannot open"),
        (tmp_path, FileError, "Is a directory"),
        (np.zeros((4, 4, 3), np.float32), InputError, "give uint8"),
        (np.zeros((0, 4), np.uint8), InputError, "no pixels"),
        (Image.new("F", (4, 4)), InputError, "32-bit"),
        (3, InputError, "this is a int"),
    ]:
        with pytest.raises(kind, match=message):
            STEPS.apply(item)
    with pytest.raises(InputError, match="too narrow"):
        dataclasses.replace(STEPS, resize=[256]).apply(np.zeros((1, 9000), np.uint8))


@pytest.mark.parametrize(
    "change", [{"size": [8]}, {"size": "8"}, {"resize": [0]}, {"scale": [1.0]}, {"resample": "x"}]
)
def test_damaged_steps_are_refused(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        from_json(ImageSteps, dataclasses.asdict(STEPS) | change, "it")


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(UnsupportedError, match=r"install vkpte's \[media\] extra"):
        STEPS.apply("p.png")


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Detr", {}),
        ("Yolos", {}),
        ("DPT", {"keep_aspect_ratio": True, "ensure_multiple_of": 14}),
    ],
)
def test_a_size_that_keeps_the_aspect_ratio(kind, settings):
    sizes = {"DPT": {"height": 70, "width": 84}}.get(
        kind, {"shortest_edge": 80, "longest_edge": 133}
    )
    theirs = getattr(transformers, f"{kind}ImageProcessorPil")(size=sizes, **settings)
    steps, random = image_steps(theirs), np.random.default_rng(1)
    for height, width in random.integers(60, 300, (60, 2)):
        image = random.integers(256, size=(height, width, 3), dtype=np.uint8)
        expected = theirs(Image.fromarray(image), return_tensors="np")["pixel_values"][0]
        np.testing.assert_allclose(steps.apply(image), expected, atol=1e-5)
