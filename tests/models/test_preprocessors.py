"""A checkpoint's inputs come from its preprocessor, and its head from its weights."""

import json

import numpy as np
import pytest
import torch
import transformers

import runtime_shim
from tests.comparing import assert_within
from tests.models.architectures import DECODER, ENCODER, WAVE, build
from tests.models.checkpoints import bert, configure, save, tokenizer
from vkpte.sources import load_source, media
from vulkan_backend import export
from vulkan_backend.frontend.interface import is_optional

PAIRS = ["who is it?", "is it far away?"], ["it is me.", "no."]


def optional_names(source):
    return [name for name, example in source.inputs.items() if is_optional(example)]


def test_a_reranker_keeps_its_token_types_and_older_calls_still_work(tmp_path):
    model = bert(num_labels=1)
    source = load_source(save(tmp_path, model, tokenizer()), max_batch=4, max_length=40)
    assert source.notes == ()
    path = tmp_path / "m.pte"
    export(source.model, source.inputs, path, dynamic_shapes=source.dynamic_shapes)
    tokens = tokenizer()(*PAIRS, padding=True, return_tensors="pt")
    ids, mask = tokens["input_ids"], tokens["attention_mask"]
    with torch.no_grad(), runtime_shim.load(path) as program:
        scores, untyped = model(**tokens).logits, model(ids, mask).logits
        assert (scores - untyped).abs().min() > 0.01
        assert_within(program.run(**tokens), scores, 1e-4)
        assert_within(program.run(ids, mask), untyped, 1e-4)
        assert_within(program.run(input_ids=ids[:1], attention_mask=mask[:1]), untyped[:1], 1e-4)


def test_the_stock_target_has_a_method_for_each_number_of_inputs(tmp_path, vkpte):
    folder = save(tmp_path / "hf", bert(), tokenizer())
    result = vkpte("export", folder, "-o", tmp_path / "m.pte", "--target", "stock", "--json")
    assert result.json["stock"]["runs"] and result.json["check"]["checked"]
    assert "call the method forward_full" in result.err
    with runtime_shim.load(tmp_path / "m.pte") as program:
        counts = {name: len(method.inputs) for name, method in program.methods.items()}
    assert counts == {"forward": 2, "forward_full": 3}


def test_an_input_that_no_value_stands_in_for_is_named(tmp_path):
    folder = save(tmp_path, build("GPT2")[0], tokenizer())
    source = load_source(folder, length=8)
    assert list(source.inputs) == ["input_ids", "attention_mask"]
    assert "can also take 'token_type_ids'" in source.notes[0]


def test_text_fills_the_length_and_later_rows_are_padded(tmp_path):
    source = load_source(save(tmp_path, bert(), tokenizer()), batch=2, length=30)
    assert tokenizer().decode(source.inputs["input_ids"][0]).startswith("[CLS] when does")
    assert source.inputs["attention_mask"].sum(1).tolist() == [30, 18]
    assert source.inputs["token_type_ids"].any(1).all()


def test_a_decoder_starts_with_its_own_token(tmp_path):
    model = build("T5")[0]
    model.config.decoder_start_token_id = 7
    source = load_source(save(tmp_path, model, tokenizer()), max_length=8)
    assert list(source.inputs) == ["input_ids", "attention_mask", "decoder_input_ids"]
    assert source.inputs["decoder_input_ids"].shape == (1, 8)
    assert source.inputs["decoder_input_ids"][0, 0] == 7


def test_a_picture_is_the_image_processors(tmp_path):
    processor = transformers.ViTImageProcessorPil(size={"height": 48, "width": 48})
    source = load_source(save(tmp_path, build("Dinov2")[0], processor))
    expected = processor(media.image(0, 480, 640), return_tensors="pt")["pixel_values"]
    assert torch.equal(source.inputs["pixel_values"], expected)
    assert "images of [48, 48]" in source.notes[0]


def test_a_pixel_mask_is_optional(tmp_path):
    source = load_source(save(tmp_path, build("Detr")[0], transformers.DetrImageProcessorPil()))
    assert source.inputs["pixel_values"].shape == (1, 3, 800, 800)
    assert optional_names(source) == ["pixel_mask"]
    assert "depends on the image" in source.notes[0]


def test_a_sounds_mask_is_optional_at_any_length(tmp_path):
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**ENCODER, **WAVE)).eval()
    extractor = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True)
    source = load_source(save(tmp_path, model, extractor), length=300, max_length=400)
    assert optional_names(source) == ["attention_mask"]
    export(source.model, source.inputs, tmp_path / "m.pte", dynamic_shapes=source.dynamic_shapes)
    sound = torch.randn(1, 350)
    with torch.no_grad(), runtime_shim.load(tmp_path / "m.pte") as program:
        assert_within(program.run(sound), model(sound).logits, 1e-3)


def test_inputs_that_the_model_cannot_do_without_are_required(tmp_path):
    settings = {"vocab_size": 99, "image_size": 32, "patch_size": 16, **ENCODER}
    model = transformers.ViltModel(transformers.ViltConfig(**settings))
    processor = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
    source = load_source(save(tmp_path, model, tokenizer(), processor))
    assert "pixel_values" in source.inputs
    assert not is_optional(source.inputs["pixel_values"])


def test_made_up_inputs_are_noted(tmp_path):
    (note,) = load_source(save(tmp_path / "bare", build("DebertaV2")[0])).notes
    assert "no preprocessor gives 'input_ids' and 'attention_mask'" in note
    notes = load_source(save(tmp_path / "small", bert(vocab_size=9), tokenizer())).notes
    assert "the model has 9 tokens" in notes[0] and "made up" in notes[1]


@pytest.mark.parametrize("names", [None, ["OurOwnTagger"]])
def test_the_head_is_found_from_the_weights(names, tmp_path):
    model = bert("ForTokenClassification", num_labels=5)
    source = load_source(configure(save(tmp_path, model, tokenizer()), architectures=names))
    assert type(source.model) is type(model)
    assert torch.equal(source.model.classifier.weight, model.classifier.weight)
    assert ["no architecture 'OurOwnTagger'" in note for note in source.notes] == [True] * bool(
        names
    )


def test_a_head_that_is_in_doubt_is_not_guessed(tmp_path):
    folder = configure(save(tmp_path, bert(num_labels=1), tokenizer()), architectures=None)
    doubt, unused = load_source(folder).notes
    assert "BertForMultipleChoice and BertForSequenceClassification" in doubt
    assert "a BertModel leaves 2 of the checkpoint's weights unused, as 'classifier.bias'" in unused


def test_layers_that_the_configuration_leaves_out_are_named(tmp_path, vkpte):
    llama = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**DECODER | {"num_hidden_layers": 2})
    )
    folder = configure(save(tmp_path / "hf", llama), num_hidden_layers=1)
    for options in ([], ["--length", 4]):
        result = vkpte("export", folder, "-o", tmp_path / "m.pte", "--no-check", *options)
        assert "weights unused, as 'model.layers.1." in result.err


def test_the_steps_of_sentence_transformers_are_named(tmp_path):
    steps = [{"type": f"sentence_transformers.models.{n}"} for n in ("Transformer", "Pooling")]
    folder = save(tmp_path, bert("Model"), tokenizer())
    (folder / "modules.json").write_text(json.dumps(steps), encoding="utf-8-sig")
    assert "goes on with Pooling, which" in load_source(folder).notes[0]


@pytest.mark.parametrize(
    "sizes",
    [
        {"max_batch": 2, "max_length": 2},
        {"inputs": {"input_ids": np.ones((1, 1), int)}, "max_batch": 2, "max_length": 5},
    ],
)
def test_the_smallest_sizes_can_be_dynamic(sizes, tmp_path):
    model = bert()
    source = load_source(save(tmp_path, model, tokenizer()), **sizes)
    assert "the file takes up to 3" in source.notes[0]
    export(source.model, source.inputs, tmp_path / "m.pte", dynamic_shapes=source.dynamic_shapes)
    with torch.no_grad(), runtime_shim.load(tmp_path / "m.pte") as program:
        for shape in ((1, 1), (2, 2), (1, 2), (2, 1)):
            call = {name: torch.ones(shape, dtype=torch.long) for name in source.inputs}
            call["input_ids"] = torch.randint(99, shape)
            assert_within(program.run(**call), model(**call).logits, 1e-4)
