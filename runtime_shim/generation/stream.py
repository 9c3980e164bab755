"""From token ids back to text, as they arrive."""

import os
from collections.abc import Collection, Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

_BYTES_IN_A_CHARACTER = 4


class TextStream:
    """Decodes the tokens that follow `before`, one at a time and in whole characters.

    The `hidden` tokens have no text. Other special tokens are written like any token.
    """

    _held: list[int]
    """The tokens whose text is still to be written."""
    _echo: str
    """Earlier text that the library will return again, and that must be dropped."""

    def __init__(
        self, tokenizer: Tokenizer, before: Sequence[int], hidden: Collection[int] = ()
    ) -> None:
        self._tokenizer, self._hidden = tokenizer, hidden
        self._start([token for token in before if token not in hidden])

    def push(self, token: int) -> str:
        """The token's text, which is empty while a character is incomplete."""
        if token in self._hidden:
            return ""
        self._held.append(token)
        try:
            text = self._stream.step(self._tokenizer, token)
        except Exception:
            # An invalid byte changed text already written. The library raises a bare Exception.
            return self.flush()
        if text is None:
            return ""
        text, self._echo = text.removeprefix(self._echo), ""
        self._written, self._held = self._held, []
        return str(text)

    def flush(self) -> str:
        """The text of the held tokens, with U+FFFD for bytes that form no character."""
        decode, held = self._decode, self._held
        old, new = decode(self._written), decode(self._written + held)
        self._start(held)
        # If one byte is invalid, a tokenizer with byte fallback replaces the whole run of bytes,
        # even those already written.
        return new[len(old) :] if new.startswith(old) else decode(held)

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))

    def _start(self, before: list[int]) -> None:
        self._stream = DecodeStream(before, skip_special_tokens=False)
        self._written = before
        self._held = []
        # The library takes text that ends in U+FFFD as unfinished, and would write it again.
        text = self._decode(before)
        self._echo = text if text.endswith("\ufffd") else ""


class StopFilter:
    """Passes text on up to the first stop string, and holds back what may be the start of one."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings, self._held = strings, ""
        self.stopped = False

    def push(self, piece: str) -> str:
        text = "" if self.stopped else self._held + piece
        if found := [at for string in self._strings if (at := text.find(string)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        starts = (at for at in range(len(text)) if self._may_follow(text[at:]))
        self._held = text[(start := next(starts, len(text))) :]
        return text[:start]

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text

    def _may_follow(self, start: str) -> bool:
        return any(string.startswith(start) for string in self._strings)


def ends_a_stop_string(tokenizer: Tokenizer, ids: Sequence[int], strings: Sequence[str]) -> bool:
    """Whether the last token completes a stop string.

    The string may start in the prompt, or be a special token.
    """
    if not strings:
        return False
    window = list(ids[-_BYTES_IN_A_CHARACTER * (max(map(len, strings)) + 1) :])
    old, new = (tokenizer.decode(part, skip_special_tokens=False) for part in (window[:-1], window))
    known = len(os.path.commonprefix([old, new]))  # noqa: RUF071 - these are not paths.
    return any(string in new[max(known - len(string) + 1, 0) :] for string in strings)
