"""A tiny checkpoint for each task, saved by the library that its users have."""

import json
import string

import torch
import transformers

from tests.models.architectures import BACKBONE, ENCODER, TEXT, VISION, WAVE, build
from tests.models.checkpoints import bert, save, tokenizer

LIMIT = 40
"""The positions of the tiny BERT."""
TEXTS = ["is it far?", "", "Zoë  saw 東京.", "a b c d e f g h i j k", "no", "it is me. who is it?"]
LONG = "who keeps the lighthouse on the island when the ferry is gone for the winter?"
LETTERS = "k'z y-ieh_saltfrvé0"


def _named(*labels):
    return {"id2label": dict(enumerate(labels))}


def sentences(folder, *later, **settings):
    """A BERT, then these modules of sentence-transformers."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Transformer

    first = Transformer(str(save(folder.with_name("bert"), bert("Model"), tokenizer())))
    first.max_seq_length = 30
    SentenceTransformer(modules=[first, *later], **settings).save(
        str(folder), create_model_card=False
    )
    return folder


def embedding(folder):
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling

    torch.manual_seed(0)
    later = Pooling(32, ("cls", "max", "mean")), Dense(96, 12), Normalize()
    return sentences(folder, *later, prompts={"query": "q. "})


def sentiment(folder):
    return save(folder, bert(**_named("bad", "fair", "good")), _limited())


def entities(folder):
    labels = _named("O", "B-PER", "I-PER", "B-LOC", "I-LOC")
    return save(folder, bert("ForTokenClassification", **labels), _limited())


def reranker(folder):
    return save(folder, bert(num_labels=1), _limited())


def pictures(folder):
    processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32}, crop_pct=0.875)
    return save(folder, build("ConvNext")[0], processor)


def speech(folder):
    torch.manual_seed(0)
    tokens = ["<pad>", "<s>", "</s>", "<unk>", "|", *string.ascii_uppercase, "'"]
    folder.mkdir()
    (folder / "vocab.json").write_text(json.dumps({token: at for at, token in enumerate(tokens)}))
    sizes = WAVE | {"conv_stride": [16, 20], "num_conv_pos_embeddings": 8}
    config = transformers.Wav2Vec2Config(**ENCODER, **sizes, initializer_range=0.3)
    return save(
        folder,
        transformers.Wav2Vec2ForCTC(config),
        transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True),
        transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json"),
    )


def _random(kind, config, spread=0.1):
    """Many of these start with zeros in their heads, or give every query the same answer."""
    torch.manual_seed(0)
    model = kind(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += torch.randn_like(parameter) * spread
    return model


_QUERIES = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 6}
_QUERIES |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, **_named("cat", "dog", "hat")}
_SQUARE = {"height": 32, "width": 32}


def detr(folder):
    config = transformers.DetrConfig(backbone_config=BACKBONE, **_QUERIES)
    processor = transformers.DetrImageProcessorPil(size={"shortest_edge": 48, "longest_edge": 100})
    return save(folder, _random(transformers.DetrForObjectDetection, config, 0.2), processor)


def rt_detr(folder):
    backbone = {"model_type": "rt_detr_resnet", "embedding_size": 8, "hidden_sizes": [8] * 4}
    backbone |= {"depths": [1] * 4, "out_indices": [2, 3, 4], "layer_type": "basic"}
    sizes = {"encoder_hidden_dim": 32, "encoder_in_channels": [8] * 3, "num_denoising": 0}
    sizes |= {"hidden_expansion": 0.25}
    config = transformers.RTDetrConfig(
        backbone_config=backbone, decoder_in_channels=[32] * 3, **sizes, **_QUERIES
    )
    processor = transformers.RTDetrImageProcessorPil(size={"height": 64, "width": 64})
    return save(folder, _random(transformers.RTDetrForObjectDetection, config), processor)


def segformer(folder):
    sizes = {"depths": [1] * 4, "sr_ratios": [2, 1, 1, 1], "hidden_sizes": [8, 8, 16, 16]}
    sizes |= {"num_attention_heads": [1, 1, 2, 2], "decoder_hidden_size": 16}
    config = transformers.SegformerConfig(**sizes, **_named(*"abcdefg"))
    model = _random(transformers.SegformerForSemanticSegmentation, config, 0.3)
    return save(folder, model, transformers.SegformerImageProcessorPil(size=_SQUARE))


def depth_anything(folder):
    backbone = VISION | {"model_type": "dinov2", "image_size": 56, "patch_size": 14}
    backbone |= {
        "num_hidden_layers": 4,
        "out_indices": [1, 2, 3, 4],
        "reshape_hidden_states": False,
    }
    sizes = {"reassemble_hidden_size": 32, "neck_hidden_sizes": [8] * 4, "fusion_hidden_size": 8}
    config = transformers.DepthAnythingConfig(backbone_config=backbone, head_hidden_size=8, **sizes)
    model = _random(transformers.DepthAnythingForDepthEstimation, config)
    model.head.conv3.bias += 1  # Its last ReLU would hide the rest.
    settings = {"size": {"height": 56, "width": 56}, "ensure_multiple_of": 14}
    return save(
        folder, model, transformers.DPTImageProcessorPil(keep_aspect_ratio=True, **settings)
    )


def backbone(folder):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32})
    return save(folder, _random(transformers.ResNetModel, config), processor)


def clip(folder):
    words = tokenizer()
    words.model_input_names = ["input_ids", "attention_mask"]
    text = TEXT | {"max_position_embeddings": 77, "bos_token_id": 2, "eos_token_id": 3}
    config = transformers.CLIPConfig(text_config=text, vision_config=VISION, projection_dim=8)
    processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=_SQUARE)
    return save(folder, _random(transformers.CLIPModel, config), processor, words)


def siglip(folder):
    import sentencepiece

    from vkpte.sources import media

    folder.mkdir()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(media.story().lower().split(". ")),
        model_prefix=folder / "trained",
        **{"vocab_size": 99, "pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, "minloglevel": 2},
    )
    words = transformers.SiglipTokenizer(
        str(folder / "trained.model"), model_input_names=["input_ids"]
    )
    text = TEXT | {"max_position_embeddings": 64, "bos_token_id": None, "eos_token_id": 1}
    config = transformers.SiglipConfig(text_config=text, vision_config=VISION)
    processor = transformers.SiglipImageProcessorPil(size=_SQUARE)
    return save(folder, _random(transformers.SiglipModel, config), processor, words)


def hearing(folder):
    config = transformers.Wav2Vec2Config(**ENCODER, **WAVE | {"conv_stride": [16, 20]})
    model = _random(transformers.Wav2Vec2Model, config)
    return save(folder, model, transformers.Wav2Vec2FeatureExtractor())


def letters(folder, padding="k"):
    """As the MMS checkpoints have it, the blank is also a letter."""
    (path := folder / "vocab.json").write_text(json.dumps({c: at for at, c in enumerate(LETTERS)}))
    return transformers.VitsTokenizer(str(path), phonemize=False, pad_token=padding)


def speaking(folder):
    config = transformers.VitsConfig(
        hidden_size=16, num_hidden_layers=1, ffn_dim=16, flow_size=8, spectrogram_bins=9,
        upsample_initial_channel=16, upsample_rates=[4, 2], upsample_kernel_sizes=[8, 4],
        resblock_kernel_sizes=[3], resblock_dilation_sizes=[[1, 3]], prior_encoder_num_flows=1,
        prior_encoder_num_wavenet_layers=1, duration_predictor_num_flows=2,
        depth_separable_num_layers=1, noise_scale=0.0, noise_scale_duration=0.0,
    )  # fmt: skip
    torch.manual_seed(0)
    folder.mkdir()
    return save(folder, transformers.VitsModel(config), letters(folder))


def _limited():
    limited = tokenizer()
    limited.model_max_length = LIMIT
    return limited
