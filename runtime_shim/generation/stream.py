"""From token ids back to text, as they arrive."""

import os
from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

_BYTES_IN_A_CHARACTER = 4


class TextStream:
    """The text that tokens add to those `before` them, in whole characters."""

    _held: list[int]
    """The tokens whose text is still to be written."""
    _echo: str

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._start(list(before))

    def push(self, token: int) -> str:
        """The new text; none while a character is incomplete."""
        self._held.append(token)
        try:
            text = self._stream.step(self._tokenizer, token)
        except Exception:  # A stray byte changed what was written. The library has no type for it.
            return self.flush()
        if text is None:
            return ""
        text, self._echo = text.removeprefix(self._echo), ""
        self._written, self._held = self._held, []
        return str(text)

    def flush(self) -> str:
        """What is still held, with U+FFFD for the bytes that make no character."""
        decode, held = self._tokenizer.decode, self._held
        old, new = decode(self._written), decode(self._written + held)
        self._start(held)
        # Byte fallback replaces a whole run of bytes if one is bad, those already written too.
        return str(new[len(old) :] if new.startswith(old) else decode(held))

    def _start(self, before: list[int]) -> None:
        self._stream = DecodeStream(before, skip_special_tokens=True)
        self._written = before
        self._held = []
        # The library takes text that ends in U+FFFD as unfinished, and would write it again.
        text = self._tokenizer.decode(before)
        self._echo = text if text.endswith("\ufffd") else ""


def ends_a_stop_string(tokenizer: Tokenizer, ids: Sequence[int], strings: Sequence[str]) -> bool:
    """Whether the last token completes one. It may start in the prompt, or be a special token."""
    if not strings:
        return False
    window = list(ids[-_BYTES_IN_A_CHARACTER * (max(map(len, strings)) + 1) :])
    old, new = (tokenizer.decode(part, skip_special_tokens=False) for part in (window[:-1], window))
    known = len(os.path.commonprefix([old, new]))  # noqa: RUF071 - these are not paths.
    return any(string in new[max(known - len(string) + 1, 0) :] for string in strings)
