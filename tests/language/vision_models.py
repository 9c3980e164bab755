"""Builds a tiny random vision-language model with its processor, and holds its file against eager.

`python -m tests.language.vision_models` saves each as it is published, gives the folder to
`vkpte export`, and prints the manual's table.
"""

import copy
import inspect
from typing import NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from runtime_shim.generation import Generator
from serialization.errors import first_line
from tests.language import decoders as text_models
from tests.language import sweeps
from vkpte.sources import media
from vkpte.sources.pretrained.checkpoint import without_video
from vkpte.sources.vision_steps import chat_inputs

VOCABULARY, CONTEXT, STEPS, TOLERANCE = 320, 640, 8, 1e-3
WIDTH = text_models.WIDTH

_NAMED = {
    "image_token": "<image>",
    "video_token": "<video>",
    "boi_token": "<boi>",
    "eoi_token": "<eoi>",
    "start_image_token": "<boi>",
    "end_image_token": "<eoi>",
    "context_image_token": "<image>",
    "vision_start_token": "<boi>",
    "vision_end_token": "<eoi>",
}
_SPECIAL = ["<s>", "</s>", "<pad>", "<turn>", "<image>", "<video>", "<boi>", "<eoi>", "<patch>"]
_SPECIAL += ["<fake_token_around_image>", "<end_of_utterance>", "<global-img>", "[IMG_BREAK]"]
_SPECIAL += ["[IMG_END]", *(f"<row_{r}_col_{c}>" for r in (1, 2, 3) for c in (1, 2, 3))]
_TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}\n{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for p in m.content %}{% if p.type == 'image' %}IMAGE{% else %}{{ p.text }}"
    "{% endif %}{% endfor %}{% endif %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


class Family(NamedTuple):
    text: str
    """The text half's architecture."""
    tower: dict
    processor: str
    images: tuple[str, dict]
    """The image processor and its settings."""
    own: dict = {}  # noqa: RUF012 - none of these is changed.
    """The model's other fields, and the processor's."""
    changes: dict = {}  # noqa: RUF012
    """Those of the text half."""
    image: str = "<image>"
    """What the template writes for an image."""


def _square(side):
    return {"size": {"height": side, "width": side}}


def _axes(*sections, **more):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(sections)}
    return {"rope_parameters": rope | more}


_VIT = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
_VIT |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 8}
_SIGLIP = _VIT | {"model_type": "siglip_vision_model", "vision_use_head": False}
_CLIP = _VIT | {"model_type": "clip_vision_model"}
_GRID = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "patch_size": 4}
_GRID |= {"out_hidden_size": WIDTH}
_WINDOWED = _GRID | {"window_size": 16, "fullatt_block_indexes": [1]}
_DEEP = _GRID | {"num_position_embeddings": 25, "deepstack_visual_indexes": [0, 1]}
_AREA = {"size": {"shortest_edge": 4 * 64, "longest_edge": 48 * 64}, "patch_size": 4}
_QWEN = "Qwen2VL", _AREA
_TILES = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
_CROPPED = "CLIP", {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
_LLAVA = {"patch_size": 8, "num_additional_image_tokens": 1, "image_seq_length": 16}
_LLAVA |= {"vision_feature_select_strategy": "default"}
_NEAREST = "GotOcr2", _square(32) | {"max_patches": 6}
_SHUFFLED = {"scale_factor": 2, "image_seq_len": 4}
_FRAMED = {"image": "<boi><image><eoi>"}
_PARTIAL = _axes(2, 1, 1, partial_rotary_factor=0.5)
_AYA = {"downsample_factor": 2, "alignment_intermediate_size": 32, "patch_size": 8, "img_size": 32}
_AYA |= {"img_patch_token": "<patch>", "start_of_img_token": "<boi>", "end_of_img_token": "<eoi>"}

FAMILIES = {
    "aya_vision": Family("cohere2", _SIGLIP, "AyaVision", _NEAREST, _AYA),
    "deepseek_vl": Family(
        "llama", _SIGLIP, "DeepseekVL", ("DeepseekVL", _square(32)), {"num_image_tokens": 16}
    ),
    "exaone4_5": Family(
        "exaone4", _WINDOWED | {"num_key_value_heads": 1}, "Exaone4_5_", _QWEN, **_FRAMED
    ),
    "gemma3": Family(
        "gemma3_text",
        _SIGLIP,
        "Gemma3",
        ("Gemma3", _square(32)),
        {"mm_tokens_per_image": 16, "image_seq_length": 16},
        image="<boi>",
    ),
    "glm4v": Family(
        "glm4v_text", _GRID | {"image_size": 20}, "Glm4v", ("Glm4v", _AREA), {}, _PARTIAL, **_FRAMED
    ),
    "glm_ocr": Family(
        "glm_ocr_text", _GRID, "Glm46V", ("Glm46V", _AREA), {}, _axes(2, 3, 3), **_FRAMED
    ),
    "idefics3": Family("llama", _VIT, "Idefics3", ("Idefics3", _TILES), _SHUFFLED),
    "internvl": Family("qwen2", _VIT, "InternVL", _NEAREST, {"image_seq_length": 4}),
    "llava": Family("llama", _CLIP, "Llava", _CROPPED, _LLAVA),
    "llava_next": Family(
        "llama",
        _CLIP,
        "LlavaNext",
        ("LlavaNext", _CROPPED[1] | {"image_grid_pinpoints": [[32, 64], [64, 32]]}),
        _LLAVA | {"image_grid_pinpoints": [[32, 64], [64, 32]]},
    ),
    "llava_onevision1_5": Family(
        "qwen3", _GRID, "Qwen2_5_VL", ("Qwen2VL", _AREA | {"temporal_patch_size": 1}), **_FRAMED
    ),
    "mistral3": Family(
        "mistral",
        _VIT | {"head_dim": 16, "model_type": "pixtral"},
        "Pixtral",
        ("Pixtral", {"size": {"longest_edge": 64}, "patch_size": 8}),
        {"patch_size": 8, "spatial_merge_size": 2, "image_token": "<image>"},
    ),
    "qwen2_5_vl": Family(
        "qwen2_5_vl_text", _WINDOWED, "Qwen2_5_VL", _QWEN, {}, _axes(2, 3, 3), **_FRAMED
    ),
    "qwen2_vl": Family(
        "qwen2_vl_text",
        {"depth": 2, "embed_dim": 32, "hidden_size": WIDTH, "num_heads": 2, "patch_size": 4},
        "Qwen2VL",
        _QWEN,
        {},
        _axes(2, 3, 3),
        **_FRAMED,
    ),
    "qwen3_5": Family(
        "qwen3_5_text",
        _GRID | {"num_position_embeddings": 25},
        "Qwen3VL",
        _QWEN,
        {},
        _PARTIAL,
        **_FRAMED,
    ),
    "qwen3_5_moe": Family(
        "qwen3_5_moe_text",
        _GRID | {"num_position_embeddings": 25},
        "Qwen3VL",
        _QWEN,
        {},
        _PARTIAL,
        **_FRAMED,
    ),
    "qwen3_vl": Family("qwen3_vl_text", _DEEP, "Qwen3VL", _QWEN, {}, _axes(4, 2, 2), **_FRAMED),
    "qwen3_vl_moe": Family(
        "qwen3_vl_moe_text", _DEEP, "Qwen3VL", _QWEN, {}, _axes(4, 2, 2), **_FRAMED
    ),
    "smolvlm": Family("llama", _VIT, "SmolVLM", ("SmolVLM", _TILES), _SHUFFLED),
    "vipllava": Family(
        "llama", _CLIP, "Llava", _CROPPED, _LLAVA | {"vision_feature_layer": [-1, -2]}
    ),
}


def tokenizer():
    """It opens a text by itself, and the template does not."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(_SPECIAL)
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    roles = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    return transformers.TokenizersBackend(
        tokenizer_object=core, **roles, extra_special_tokens=_NAMED
    )


def build(name, **changes):
    """The model and its processor. No weight keeps its initial value."""
    torch.manual_seed(0)
    family, words = FAMILIES[name], tokenizer()
    own, id_of = family.own | changes, words.convert_tokens_to_ids
    kind = getattr(transformers, f"{family.processor}Processor")
    images = getattr(transformers, f"{family.images[0]}ImageProcessorPil")
    template = _TEMPLATE.replace("IMAGE", family.image)
    given = own | {"tokenizer": words, "video_processor": None, "chat_template": template}
    given["image_processor"] = images(**own.get("images", family.images[1]))
    with without_video():
        processor = kind(**{k: given[k] for k in given if k in inspect.signature(kind).parameters})

    ids = {"bos_token_id": id_of("<s>"), "eos_token_id": id_of("</s>")}
    sizes = {
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 2048,
        "pad_token_id": id_of("<pad>"),
    }
    text = text_models.config_of(family.text, **ids, **sizes, **copy.deepcopy(family.changes))
    stated = transformers.AutoConfig.for_model(name).to_dict()
    seen = id_of(own.get("img_patch_token", "<image>"))
    own = own | {"image_token_id": seen, "image_token_index": seen, **ids}
    own |= {"video_token_id": id_of("<video>"), "pad_token_id": id_of("<pad>")}
    fields = {key: value for key, value in own.items() if key in stated}
    tower = family.tower | own.get("tower", {})
    config = transformers.AutoConfig.for_model(
        name, text_config=text.to_dict(), vision_config=tower, **fields
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    model.generation_config.eos_token_id = ids["eos_token_id"]
    for parameter in model.eval().requires_grad_(False).parameters():
        parameter += torch.randn_like(parameter) / 10
    return model, processor


def save(folder, model, processor):
    model.save_pretrained(folder)
    with without_video():
        processor.save_pretrained(folder)
    return folder


def image_part(row, height, width):
    return {"type": "image", "image": Image.fromarray(media.image(row, height, width))}


def user(*parts):
    texts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": "user", "content": texts}


def conversations():
    """Two images, a later turn with a third, another image in the first place, and none."""
    first = user(image_part(0, 75, 131), "and", image_part(1, 90, 37), "differ?")
    answer = {"role": "assistant", "content": [{"type": "text", "text": "Yes."}]}
    yield [first]
    yield [first, answer, user("This one?", image_part(2, 12, 12))]
    yield [user(image_part(3, 75, 131), *first["content"][1:])]
    yield [user("Hello")]


def expected_of(model, processor, messages, steps=STEPS):
    """transformers' greedy tokens, and the logits of each."""
    inputs = chat_inputs(processor, messages)
    options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    made = model.generate(**inputs, **options, max_new_tokens=steps)
    tokens = made.sequences[0, inputs["input_ids"].shape[1] :].tolist()
    return tokens, torch.cat(made.logits).numpy()


def gap_of(model, processor, generator, messages):
    """The largest error in a reply's logits, as a share of a logit. Its tokens must be the same."""
    tokens, expected = expected_of(model, processor, messages)
    got = []
    options = {"max_tokens": STEPS, "temperature": 0}
    reply = generator.generate(
        messages, **options, logits_processor=lambda _, logits: got.append(logits.copy())
    )
    assert reply.tokens == tokens, f"it writes {reply.tokens}, and transformers {tokens}"
    return float(np.abs(np.stack(got) - expected).max() / np.abs(expected).max())


def exported(folder, *options):
    return sweeps.export(folder, "-o", folder / "m.pte", "--max-context", CONTEXT, *options)


def verdict(name, folder, dtype=torch.bfloat16):
    try:
        model, processor = build(name)
        save(folder, model.to(dtype), processor)
        model = type(model).from_pretrained(folder, dtype=torch.float32)
        expected_of(model, processor, next(conversations()), 1)
    except Exception as error:
        return "not built", first_line(error)
    try:
        report, notes = exported(folder)
        if not report:
            return "wrong", notes
        with Generator(report["path"]) as generator:
            if not generator.takes_images:
                return "text only", notes.partition("vision tower: ")[2]
            gap = max(gap_of(model, processor, generator, each) for each in conversations())
    except Exception as error:
        return "wrong", first_line(error)
    if not gap <= TOLERANCE:
        return "wrong", f"{gap:.1e} off"
    if on_cpu := {call["operator"] for call in report["cpu_operators"]}:
        return "partly on the CPU", ", ".join(sorted(on_cpu))
    return "right", f"{gap:.1e} off; {report['check']['reason'] or 'checked'}"


if __name__ == "__main__":
    sweeps.main(__doc__, FAMILIES, verdict, "bfloat16")
