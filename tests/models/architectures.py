"""Many architectures from transformers, with random weights and mostly small."""

import torch
import transformers

from tests.models.apart import padded_tokens

rn = torch.randn

ENCODER = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "intermediate_size": 48,
}
TEXT = {**ENCODER, "vocab_size": 99, "max_position_embeddings": 40, "pad_token_id": 0}
DECODER = {**TEXT, "num_key_value_heads": 2, "head_dim": 8}
VISION = {**ENCODER, "image_size": 32, "patch_size": 8}
BOTH = {
    "d_model": 32,
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 48 for side in ("encoder", "decoder")},
}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
BACKBONE = {"model_type": "resnet", **STAGES, "embedding_size": 8, "out_indices": [2]}
WAVE = {"conv_dim": [8, 8], "conv_kernel": [10, 3], "conv_stride": [5, 2]}


def text():
    return padded_tokens(2, 12, 99)


def image(side=32):
    return {"pixel_values": rn(2, 3, side, side)}


def decoder():
    return {"decoder_input_ids": torch.randint(99, (2, 5))}


# Model class, configuration, inputs.
QUICK = {
    "Whisper": (
        "WhisperForConditionalGeneration",
        {**BOTH, "vocab_size": 99, "pad_token_id": 0, "max_source_positions": 15},
        lambda: {"input_features": rn(2, 80, 30), **decoder()},
    ),
    "T5": (
        "T5ForConditionalGeneration",
        {"vocab_size": 99, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1},
        # Long enough that the position buckets are computed on the GPU, not folded.
        lambda: padded_tokens(2, 100, 99) | decoder(),
    ),
    "Detr": (
        "DetrForObjectDetection",
        {**BOTH, "num_queries": 5, "backbone_config": BACKBONE},
        lambda: {**image(), "pixel_mask": (torch.arange(32) < 20).long().repeat(2, 32, 1)},
    ),
    "MobileNetV2": (
        "MobileNetV2ForImageClassification",
        {"depth_multiplier": 0.25},
        lambda: image(96),
    ),
    "GPT2": ("GPT2LMHeadModel", {"vocab_size": 99, "n_embd": 32, "n_layer": 1, "n_head": 4}, text),
    "Dinov2": ("Dinov2Model", VISION, lambda: image(48)),
    "Wav2Vec2": ("Wav2Vec2ForCTC", ENCODER | WAVE, lambda: {"input_values": rn(2, 300)}),
    "ConvNext": ("ConvNextForImageClassification", {**STAGES, "num_stages": 2}, image),
}
SLOW = {
    "ConvNext-tiny": ("ConvNextForImageClassification", {}, lambda: image(224)),
    "MobileNetV2-1.0": ("MobileNetV2ForImageClassification", {}, lambda: image(224)),
    "Detr-resnet-50": (
        "DetrForObjectDetection",
        {"backbone_config": {"model_type": "resnet", "out_indices": [4]}},
        lambda: image(128),
    ),
    "Llama": ("LlamaForCausalLM", DECODER, text),
    "Swin": (
        "SwinModel",
        {"image_size": 32, "embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 4},
        image,
    ),
    "Qwen3": ("Qwen3ForCausalLM", DECODER, text),
    "Gemma2": ("Gemma2ForCausalLM", {**DECODER, "sliding_window": 4}, text),
    "Phi": ("PhiForCausalLM", TEXT, text),
    "GPTNeoX": ("GPTNeoXForCausalLM", TEXT, text),
    "Bloom": ("BloomForCausalLM", {"vocab_size": 99, "hidden_size": 32, "n_layer": 1}, text),
    "Mamba": ("MambaModel", {"vocab_size": 99, "hidden_size": 16, "num_hidden_layers": 1}, text),
    "Roberta": ("RobertaForMaskedLM", TEXT, text),
    "DebertaV2": (
        "DebertaV2Model",
        {**TEXT, "relative_attention": True, "pos_att_type": ["c2p", "p2c"], "position_buckets": 8},
        text,
    ),
    "ModernBert": ("ModernBertModel", {**TEXT, "num_hidden_layers": 2, "local_attention": 4}, text),
    "Bart": (
        "BartForConditionalGeneration",
        {**BOTH, "vocab_size": 99},
        lambda: text() | decoder(),
    ),
    "CLIP": (
        "CLIPModel",
        {"text_config": {**TEXT, "eos_token_id": 2}, "vision_config": VISION},
        lambda: text() | image(),
    ),
    "SiglipVision": ("SiglipVisionModel", VISION, image),
    "Beit": ("BeitModel", {**VISION, "use_relative_position_bias": True}, image),
    "Segformer": (
        "SegformerForSemanticSegmentation",
        {**STAGES, "num_encoder_blocks": 2, "decoder_hidden_size": 16},
        lambda: image(64),
    ),
    "RegNet": ("RegNetModel", {**STAGES, "embedding_size": 8, "groups_width": 4}, image),
    "PoolFormer": ("PoolFormerModel", {**STAGES, "num_encoder_blocks": 2}, image),
    "Yolos": ("YolosForObjectDetection", {**VISION, "image_size": [32, 48]}, image),
    "VideoMAE": (
        "VideoMAEModel",
        {**VISION, "num_frames": 4},
        lambda: {"pixel_values": rn(1, 4, 3, 32, 32)},
    ),
}
ARCHITECTURES = QUICK | SLOW


def build(name):
    kind, settings, inputs = ARCHITECTURES[name]
    torch.manual_seed(0)
    config = getattr(transformers, f"{name.partition('-')[0]}Config")(**settings)
    config.use_cache = False
    model = getattr(transformers, kind)(config).eval()
    # Fresh models have zero biases and tiny gains, which would hide mistakes.
    for parameter in model.parameters():
        fan_in = max(parameter.shape[1:].numel(), 1)
        parameter.data += rn(parameter.shape) * min(0.1, fan_in**-0.5 / 2)
    calibrate(model, inputs())
    return model, inputs()


def calibrate(model, inputs):
    """Give batch norms real statistics; without them the input fades out of a deep stack."""
    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    if norms:
        for norm in norms:
            norm.train().momentum = 1.0
        with torch.no_grad():
            model(**inputs)
        model.eval()
