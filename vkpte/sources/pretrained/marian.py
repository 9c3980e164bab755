"""Marian's tokenizer, which transformers runs on SentencePiece, for the `tokenizers` library."""

from typing import Any

from tokenizers import AddedToken, processors

from serialization import ExportError

_SAMPLES = "The ferry leaves at 7:45, doesn't it?", "  Zoë's  café –\tnaïve\nﬁsh 日本 "  # noqa: RUF001
_NEVER = -1e6
"""The score of a piece that only the target language has."""


def as_fast(tokenizer: Any) -> Any:
    """The tokenizer if it has a `tokenizers` backend, or an equal one that has, or None."""
    if tokenizer is None or hasattr(tokenizer, "backend_tokenizer"):
        return tokenizer
    if not hasattr(tokenizer, "spm_source") or tokenizer.separate_vocabs:
        return None
    fast = _converted(tokenizer)
    codes = tokenizer.supported_language_codes[:1]
    for text in (*_SAMPLES, *(f"{code} {_SAMPLES[0]}" for code in codes)):
        if fast.encode(text) != tokenizer.encode(text):
            raise ExportError(f"its tokenizer cannot be stored: it splits {text!r} in its own way")
    return fast


def _converted(tokenizer: Any) -> Any:
    """SentencePiece gives the pieces and their scores, and a separate vocabulary their ids."""
    import transformers
    from sentencepiece import sentencepiece_model_pb2
    from transformers.convert_slow_tokenizer import SpmConverter

    proto = sentencepiece_model_pb2.ModelProto()
    proto.ParseFromString(tokenizer.spm_source.serialized_model_proto())
    proto.trainer_spec.unk_id = tokenizer.unk_token_id
    scores = {piece.piece: piece.score for piece in proto.pieces}
    pieces = tokenizer.convert_ids_to_tokens(range(tokenizer.vocab_size))
    core = SpmConverter.build_tokenizer_from_spm_proto(
        proto, [(piece, scores.get(piece, _NEVER)) for piece in pieces]
    )
    core.add_tokens([AddedToken(c, normalized=False) for c in tokenizer.supported_language_codes])
    end = tokenizer.eos_token, tokenizer.eos_token_id
    core.post_processor = processors.TemplateProcessing(f"$A {end[0]}", special_tokens=[end])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        model_max_length=tokenizer.model_max_length,
        **tokenizer.special_tokens_map,
    )
