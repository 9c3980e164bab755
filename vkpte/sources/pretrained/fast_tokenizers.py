"""Marian's, SigLIP's and VITS's tokenizers, which transformers runs in Python, for `tokenizers`."""

import re
import string
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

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
    elif getattr(tokenizer, "add_blank", False) and not (
        tokenizer.phonemize or tokenizer.is_uroman
    ):
        letters = "".join(tokenizer.encoder)
        fast, more = _between_blanks(tokenizer), [letters, letters[::-1].upper(), letters[0] * 2]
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


def _between_blanks(tokenizer: Any) -> Any:
    """Each letter that the vocabulary has, with token 0 on both sides. That may be a letter too."""
    import transformers

    blank, mark = tokenizer.convert_ids_to_tokens(0), "\U000f0000"
    codes = {letter: f"\\x{{{ord(letter):x}}}" for letter in tokenizer.encoder if len(letter) == 1}
    steps: list[Any] = [
        normalizers.Lowercase(),
        normalizers.Replace(Regex(f"[^{''.join(codes.values())}]"), ""),
        normalizers.Strip(),
    ]
    # A special token gets no blanks, and parts the text into runs that each start with one.
    special = codes.pop(blank, "") if blank in tokenizer.all_special_tokens else ""
    start = f"(?<![^{special}])" if special else r"\A"
    steps += [normalizers.Replace(Regex(start + code), mark + at) for at, code in codes.items()]
    steps += [normalizers.Replace(letter, letter + mark) for letter in codes]
    core = Tokenizer(models.WordLevel(tokenizer.encoder, unk_token=blank))
    core.normalizer = normalizers.Sequence(steps)  # The mark is unknown, and so becomes the blank.
    core.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, model_input_names=tokenizer.model_input_names
    )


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
