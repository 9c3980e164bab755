"""Marian's and SigLIP's tokenizers, which transformers runs in Python, for `tokenizers`."""

import re
import string
from typing import Any

from tokenizers import AddedToken, Regex, normalizers, processors

from serialization import ExportError

_SAMPLES = "The ferry leaves at 7:45, doesn't it?", "  Zoë's  café –\tnaïve\nﬁsh 日本 "  # noqa: RUF001
_NEVER = -1e6
"""The score of a piece that only the target language has."""


def as_fast(tokenizer: Any) -> Any:
    """The tokenizer if it has a `tokenizers` backend, or an equal one that has, or None."""
    if tokenizer is None or hasattr(tokenizer, "backend_tokenizer"):
        return tokenizer
    if hasattr(tokenizer, "canonicalize_text"):
        fast, more = _without_punctuation(tokenizer), ["", f"A {'b'.join(string.punctuation)} !"]
    elif hasattr(tokenizer, "spm_source") and not tokenizer.separate_vocabs:
        codes = tokenizer.supported_language_codes
        fast = _converted(tokenizer, tokenizer.spm_source)
        fast.backend_tokenizer.add_tokens([AddedToken(code, normalized=False) for code in codes])
        more = [f"{code} {_SAMPLES[0]}" for code in codes[:1]]
    else:
        return None
    for text in (*_SAMPLES, *more):
        if fast.encode(text) != tokenizer.encode(text):
            raise ExportError(f"its tokenizer cannot be stored: it splits {text!r} in its own way")
    return fast


def _without_punctuation(tokenizer: Any) -> Any:
    core = (fast := _converted(tokenizer, tokenizer.sp_model)).backend_tokenizer
    core.normalizer = normalizers.Sequence(
        [
            *[normalizers.Lowercase()] * tokenizer.do_lower_case,
            normalizers.Replace(Regex(f"[{re.escape(string.punctuation)}]"), ""),
            normalizers.Replace(Regex(r"[\s▁]+"), " "),
            normalizers.Strip(),
            *filter(None, [core.normalizer]),
        ]
    )
    end = tokenizer.eos_token, tokenizer.eos_token_id
    core.post_processor = processors.TemplateProcessing(
        f"$A {end[0]}", f"$A {end[0]} $B {end[0]}", [end]
    )
    fast.model_input_names = tokenizer.model_input_names
    return fast


def _converted(tokenizer: Any, splitter: Any) -> Any:
    """SentencePiece gives the pieces and their scores, and a separate vocabulary their ids."""
    import transformers
    from sentencepiece import sentencepiece_model_pb2
    from transformers.convert_slow_tokenizer import SpmConverter

    proto = sentencepiece_model_pb2.ModelProto()
    proto.ParseFromString(splitter.serialized_model_proto())
    proto.trainer_spec.unk_id = tokenizer.unk_token_id
    scores = {piece.piece: piece.score for piece in proto.pieces}
    pieces = tokenizer.convert_ids_to_tokens(range(tokenizer.vocab_size))
    core = SpmConverter.build_tokenizer_from_spm_proto(
        proto, [(piece, scores.get(piece, _NEVER)) for piece in pieces]
    )
    end = tokenizer.eos_token, tokenizer.eos_token_id
    core.post_processor = processors.TemplateProcessing(f"$A {end[0]}", special_tokens=[end])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        model_max_length=tokenizer.model_max_length,
        **tokenizer.special_tokens_map,
    )
