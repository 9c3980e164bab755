"""Chats with images, against transformers on the same checkpoint."""

import base64
import functools
import io
import json

import numpy as np
import pytest
from PIL import Image

from runtime_shim.generation import Generator
from runtime_shim.generation.decoder import Decoder
from runtime_shim.generation.vision import VISION, ImageToken, Tile
from serialization import ExportError, FormatError, InputError
from tests.language import vision_models as tiny
from tests.language.vision_models import conversations, expected_of, gap_of, image_part, user
from vkpte.causal import export_causal, tower
from vkpte.files.weight_files import open_weights
from vkpte.sources.vision_steps import chat_inputs, vision_steps

QUICK = "idefics3", "gemma3", "qwen2_5_vl"
"""Tiles, two-way attention, and positions in three axes with a tower that has windows."""
TEXT_ONLY = {"deepseek_vl": "does more than resize", "llava_next": "depends on the image"}


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """A family's model, its processor, and its file from `vkpte export`."""

    @functools.cache
    def make(name):
        model, processor = tiny.build(name)
        report, notes = tiny.exported(tiny.save(tmp_path_factory.mktemp(name), model, processor))
        assert report["check"]["checked"] and not report["cpu_operators"] and not notes
        return model, processor, report["path"]

    return make


@pytest.mark.parametrize("name", QUICK)
def test_replies_are_transformers(name, seeing):
    model, processor, path = seeing(name)
    with Generator(path) as generator:
        for messages in conversations():
            assert gap_of(model, processor, generator, messages) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(tiny.FAMILIES.keys() - {*QUICK, "mistral3"}))
def test_every_family(name, tmp_path):
    outcome, detail = tiny.verdict(name, tmp_path)
    assert outcome == ("text only" if name in TEXT_ONLY else "right"), detail
    assert TEXT_ONLY.get(name, "checked") in detail


@pytest.mark.parametrize("name", ["idefics3", "internvl", "qwen2_vl", "glm4v"])
def test_images_of_any_shape_are_cut_as_the_processor_cuts_them(name):
    model, processor = tiny.build(name)
    vision, random = vision_steps(processor, model.config), np.random.default_rng(1)
    for shape in [(6, 70), (64, 64), (32, 64), *random.integers(5, 200, (30, 2))]:
        image = Image.fromarray(random.integers(256, size=(*shape, 3), dtype=np.uint8))
        expected = chat_inputs(processor, [user({"type": "image", "image": image})])["pixel_values"]
        got = np.concatenate([tile.inputs[0] for tile in vision.prepare([image], 999)[1]])
        np.testing.assert_allclose(got.ravel(), expected.ravel(), atol=1e-5)


def test_the_tower_runs_only_for_new_images(seeing, monkeypatch):
    first, later, changed, text = conversations()
    with Generator(seeing("qwen2_5_vl")[2]) as generator:
        embed, runs = Decoder._embed, []
        monkeypatch.setattr(Decoder, "_embed", lambda *args: runs.append(args) or embed(*args))
        generator.prepack()
        generator.generate(text, max_tokens=2)
        without = generator.program.stats.weight_bytes
        assert not runs
        opening = generator.generate(first, max_tokens=2)
        assert len(runs) == 2 and generator.program.stats.weight_bytes > without
        assert generator.generate(later, max_tokens=2).cached_tokens >= opening.prompt_tokens
        assert len(runs) == 3
        # The same ids, but other pixels after the first eight tokens.
        assert generator.generate(changed, max_tokens=2).cached_tokens == 8
        assert len(runs) == 5


def test_a_saved_conversation_knows_its_images(seeing, tmp_path):
    (model, processor, path), (first, later, changed, _) = seeing("qwen2_5_vl"), conversations()
    with Generator(path) as generator:
        with generator.conversation() as talk:
            opening = talk.generate(first, max_tokens=1)
            talk.save(tmp_path / "talk")
        for messages, cached in (later, opening.prompt_tokens), (changed, 8):
            with generator.conversation(tmp_path / "talk") as talk:
                reply = talk.generate(messages, max_tokens=4)
            assert reply.cached_tokens == cached
            assert reply.tokens == expected_of(model, processor, messages, 4)[0]


def test_an_image_that_sees_itself_is_never_split(seeing):
    model, processor, path = seeing("gemma3")
    with Generator(path) as generator:
        generator.generate("Hi", max_tokens=1)
        at_first = generator.program.stats.state_bytes
        # The first chunk of 128 tokens would end inside the image.
        messages = [user("x" * 110, image_part(0, 40, 40), "y" * 100, image_part(1, 9, 9), "?")]
        assert gap_of(model, processor, generator, messages) < 1e-4
        assert generator.program.stats.state_bytes > at_first  # The cache grows with the text.


@pytest.mark.slow
def test_an_image_of_more_tokens_than_a_chunk(tmp_path):
    """As in Gemma 3 itself. Its rings must then have room for the whole image."""
    sizes = {"mm_tokens_per_image": 256, "image_seq_length": 256, "tower": {"image_size": 128}}
    model, processor = tiny.build("gemma3", **sizes, images={"size": {"height": 128, "width": 128}})
    report, _ = tiny.exported(tiny.save(tmp_path, model, processor))
    messages = [user("Look:", image_part(0, 40, 70), "and", image_part(1, 70, 40), "?")]
    with Generator(report["path"]) as generator:
        assert generator.settings.cache.rewind == 255
        assert gap_of(model, processor, generator, messages) < 1e-4


def test_image_tokens_are_equal_only_for_equal_pixels():
    a, same, other = (Tile.of((1, 2), np.full((1, 3, 2, 2), v, np.float32)) for v in (0, 0, 1))
    token = ImageToken.of(7, a, 0)
    assert token == ImageToken.of(7, same, 0) and int(token) == 7
    assert all(token != each for each in (7, ImageToken.of(7, a, 1), ImageToken.of(7, other, 0)))


def test_forms_of_an_image_and_mistakes(seeing, tmp_path):
    image, saved = image_part(0, 30, 50)["image"], io.BytesIO()
    image.save(tmp_path / "a.png"), image.save(saved, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(saved.getvalue()).decode()}"
    with Generator(seeing("idefics3")[2]) as generator:
        expected = generator.logits([user(image_part(0, 30, 50), "What?")])
        for part in (
            {"type": "image", "image": np.asarray(image)},
            {"type": "image", "path": tmp_path / "a.png"},
            {"type": "image_url", "image_url": {"url": url}},
        ):
            np.testing.assert_allclose(generator.logits([user(part, "What?")]), expected, atol=1e-5)
        # The image token's name stays text, whoever writes it.
        spelled = [user("<ima", "ge>"), {"role": "assistant", "content": "<image>"}, user("?")]
        plain = [user("<other>"), {"role": "assistant", "content": "<other>"}, user("?")]
        counts = {generator.generate(m, max_tokens=1).prompt_tokens for m in (spelled, plain)}
        assert len(counts) == 1
        for part, cause in [
            ({"type": "image"}, "holds no image"),
            ({"type": "image", "url": "cat.png"}, "nothing is fetched"),
            ({"type": "image_url", "image_url": {"url": "data:image/png;base64,?"}}, "not base64"),
            ({"type": "audio"}, "type 'audio'"),
        ]:
            with pytest.raises(InputError, match=cause):
                generator.generate([user(part)])
        with pytest.raises(InputError, match=r"50 by 50 pixels, the images take 680 tokens"):
            generator.generate([user(*[image_part(0, 50, 50)] * 20)])


def test_the_command(seeing, vkpte, tmp_path, monkeypatch, chat):
    model, processor, path = seeing("idefics3")
    parts = [image_part(0, 30, 50), image_part(1, 64, 20)]
    flags = ["--max-tokens", 4, "--json"]
    for at, part in enumerate(parts):
        part["image"].save(tmp_path / f"{at}.png")
        flags += ["--image", tmp_path / f"{at}.png"]
    expected, _ = expected_of(model, processor, [user(*parts, "What?")], 4)
    assert vkpte("generate", path, *flags, "--prompt", "What?").json["tokens"] == expected
    monkeypatch.setattr("sys.stdin", io.StringIO("What?\nWhy?\n"))
    first, second = map(json.loads, vkpte("generate", path, *flags).out.splitlines())
    assert first["tokens"] == expected and second["cached_tokens"] >= first["prompt_tokens"]
    assert "--raw leaves that out" in vkpte("generate", path, *flags, "-p", "a", "--raw").err
    assert "takes --prompt, and not --image" in vkpte("generate", chat, *flags, "-p", "a").err


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ({"tile_tokens": 5}, FormatError, "for 5 tokens"),
        ({"texts": {}}, InputError, "no text for an image of 50 by 30"),
        ({"placeholder": "<none>"}, InputError, "gives 0 places"),
        ({"tiling": {"rule": "spiral", "side": 32}}, FormatError, "damaged object 'vision.json'"),
        ({"two_way": True, "tile_tokens": 999}, FormatError, "a whole image in one call"),
    ],
)
def test_a_record_that_does_not_fit_is_refused(changes, error, cause, seeing, monkeypatch):
    with Generator(path := seeing("idefics3")[2]) as generator:
        objects = dict(generator.program.objects)
    objects[VISION] = json.dumps(json.loads(objects[VISION]) | changes).encode()
    monkeypatch.setattr(type(generator.program), "objects", objects)
    with pytest.raises(error, match=cause), Generator(path) as generator:
        generator.generate([user(image_part(0, 30, 50))], max_tokens=1)


def test_a_model_that_is_fed_another_way_is_refused(tmp_path, monkeypatch):
    model, processor = tiny.build("llava")
    own = type(model.model).forward

    def brighter(self, *args, pixel_values=None, **kwargs):
        result = own(self, *args, pixel_values=pixel_values, **kwargs)
        result.last_hidden_state = result.last_hidden_state * (1 if pixel_values is None else 1.1)
        return result

    monkeypatch.setattr(type(model.model), "forward", brighter)
    with pytest.raises(ExportError, match="cannot take images: its logits differ"):
        export_causal(model, processor, tmp_path / "m.pte")


@pytest.mark.slow
def test_a_tower_that_does_not_trace_costs_only_the_images(tmp_path, monkeypatch):
    monkeypatch.setattr(tower._Numbers, "_read", lambda self, site, read: read())
    report, notes = tiny.exported(tiny.save(tmp_path, *tiny.build("idefics3")))
    assert "leaves out the model's vision tower: torch.export cannot trace 'encode_image'" in notes
    with Generator(report["path"]) as generator:
        assert not generator.takes_images and generator.generate("Hi", max_tokens=1).tokens


@pytest.mark.slow
def test_quantising_covers_both_halves(tmp_path):
    folder = tiny.save(tmp_path, *tiny.build("gemma3"))
    report, _ = tiny.exported(folder, "--quantize", "int8")
    assert report["check"]["checked"]
    with open_weights(report["path"]) as weights:
        for layer in "vision_tower.encoder.layers.0.mlp.fc1", "language_model.layers.0.mlp.up_proj":
            own = [w for w in weights if any(f"{layer}.weight" in name for name in w.names)]
            assert 0 < sum(weight.size for weight in own) < 2 * 32 * (32 if "fc1" in layer else 64)
    report, notes = tiny.exported(folder, "--no-vision")
    assert "encode_image" not in report["methods"] and "leaves out" in notes
