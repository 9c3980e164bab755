"""Small encoder-decoders with random weights, and their real preprocessors."""

import io
import json

import torch
import transformers

from tests.language import tiny
from vkpte.sources import media

START, END = tiny.START, tiny.END
ENGLISH, GERMAN, TRANSLATE, TRANSCRIBE, NO_TIMESTAMPS = range(END + 1, END + 6)
SECONDS = 2
"""In a window of the small Whisper."""

_BART = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "max_position_embeddings": 64}
_BART |= {f"{side}_attention_heads": 2 for side in ("encoder", "decoder")}
_BART |= {f"{side}_ffn_dim": 48 for side in ("encoder", "decoder")}
_TOKENS = {"vocab_size": tiny.VOCABULARY, "decoder_start_token_id": START, "pad_token_id": 0}
_TOKENS |= {"bos_token_id": START, "eos_token_id": END}
_TEXT = {
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_decoder_layers": 2},
    "bart": _BART | {"forced_eos_token_id": None},
    "marian": _BART | {"forced_eos_token_id": None, "decoder_vocab_size": None},
}


def _shaken(model):
    """Small weights would give the same token for ever, whatever the encoder had read."""
    for name, parameter in model.eval().requires_grad_(False).named_parameters():
        is_table = parameter.shape[0] == model.get_output_embeddings().out_features
        parameter.copy_(parameter / 10 if is_table and "norm" not in name else parameter)
        parameter += torch.randn_like(parameter) / 4
    return model


def text_model(name, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **(_TOKENS | _TEXT[name] | changes))
    return _shaken(transformers.AutoModelForSeq2SeqLM.from_config(config))


def marian_tokenizer(folder):
    """Its two languages have their own pieces, and the ids are in neither's order."""
    import sentencepiece

    pieces = {">>de<<"}
    for side, text in ("source", media.passage(0, 90)), ("target", media.passage(0, 90)[::-1]):
        written = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(text.split(".")),
            model_writer=written,
            vocab_size=70,
            minloglevel=2,
        )
        (folder / f"{side}.spm").write_bytes(written.getvalue())
        model = sentencepiece.SentencePieceProcessor(model_proto=written.getvalue())
        pieces |= set(model.id_to_piece(list(range(3, len(model)))))
    names = ["</s>", "<unk>", *sorted(pieces), "<pad>"]
    (folder / "vocab.json").write_text(json.dumps({name: at for at, name in enumerate(names)}))
    files = (str(folder / name) for name in ("source.spm", "target.spm", "vocab.json"))
    return transformers.MarianTokenizer(*files)


def trocr():
    torch.manual_seed(0)
    encoder = transformers.ViTConfig(
        hidden_size=24,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        image_size=32,
    )
    sizes = {name: size for name, size in _BART.items() if "encoder" not in name}
    decoder = transformers.TrOCRConfig(**sizes, **_TOKENS)
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    model = _shaken(transformers.VisionEncoderDecoderModel(config))
    model.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=START, eos_token_id=END, pad_token_id=0
    )
    images = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    return model, transformers.TrOCRProcessor(images, tiny.tokenizer())


def whisper():
    torch.manual_seed(0)
    sizes = {name: size for name, size in _BART.items() if name != "max_position_embeddings"}
    sizes |= {"num_mel_bins": 16, "max_source_positions": 50 * SECONDS, "max_target_positions": 24}
    tokens = _TOKENS | {"vocab_size": NO_TIMESTAMPS + 2 + 50 * SECONDS, "pad_token_id": END}
    config = transformers.WhisperConfig(**sizes, **tokens, begin_suppress_tokens=None)
    model = _shaken(transformers.WhisperForConditionalGeneration(config))
    model.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=START,
        eos_token_id=END,
        pad_token_id=END,
        max_length=24,
        is_multilingual=True,
        lang_to_id={"<|en|>": ENGLISH, "<|de|>": GERMAN},
        task_to_id={"translate": TRANSLATE, "transcribe": TRANSCRIBE},
        forced_decoder_ids=[[1, None], [2, TRANSCRIBE]],
        no_timestamps_token_id=NO_TIMESTAMPS,
        max_initial_timestamp_index=10,
        suppress_tokens=[START, TRANSLATE, TRANSCRIBE],
        begin_suppress_tokens=[END],
    )
    return model, transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=SECONDS)
