"""Tiny checkpoints with their preprocessors, as `save_pretrained` writes them."""

import json
import string

import torch
import transformers

from tests.models.architectures import TEXT

VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase, "?", "."]
VOCABULARY += [f"##{letter}" for letter in string.ascii_lowercase]


def tokenizer():
    return transformers.BertTokenizer({token: at for at, token in enumerate(VOCABULARY)})


def save(folder, model, *preprocessors):
    for part in (model, *preprocessors):
        part.save_pretrained(folder)
    return folder


def bert(kind="ForSequenceClassification", **settings):
    torch.manual_seed(0)
    config = transformers.BertConfig(**TEXT | {"initializer_range": 0.3} | settings)
    return getattr(transformers, f"Bert{kind}")(config).eval()


def configure(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder
