"""A tiny checkpoint for each task, saved by the library that its users have."""

import json
import string

import torch
import transformers

from tests.models.architectures import ENCODER, WAVE, build
from tests.models.checkpoints import bert, save, tokenizer

LIMIT = 40
"""The positions of the tiny BERT."""
TEXTS = ["is it far?", "", "Zoë  saw 東京.", "a b c d e f g h i j k", "no", "it is me. who is it?"]
LONG = "who keeps the lighthouse on the island when the ferry is gone for the winter?"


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


def _limited():
    limited = tokenizer()
    limited.model_max_length = LIMIT
    return limited
