"""Feeds tokens to a program's cached method, and remembers which ones the cache holds."""

from collections.abc import Sequence

import numpy as np

from runtime_shim.program import Program
from serialization import FormatError, InputError
from serialization.extras.generation import METHOD, SETTINGS, Settings

# Each input length needs its own plan, and a delegate caches eight plans. So inputs are padded to
# the next of these lengths, or to the model's largest.
_LENGTHS = (1, 8, 16, 32, 48, 64, 96)


class Decoder:
    def __init__(self, program: Program, origin: str) -> None:
        if METHOD not in program.methods or SETTINGS not in program.objects:
            raise InputError(
                f"{origin} has no key-value cache to generate with; make it with `vkpte export` "
                "from a Llama, Qwen or GPT-2 model, with no option that sets input shapes"
            )
        self.settings = Settings.from_bytes(program.objects[SETTINGS], origin)
        signature = program.methods[METHOD]
        match [spec.shape for spec in (*signature.inputs, *signature.outputs)]:
            case [(1, int(chunk)), (_,), (1, int(vocabulary))] if chunk > 0:
                self._chunk, self.vocabulary = chunk, vocabulary
            case _:
                raise FormatError(f"{origin}: {METHOD!r} does not map ids and positions to logits")
        self._program = program
        self._held: list[int] = []

    def rewind(self, tokens: Sequence[int]) -> int:
        """Keep what the cache shares with the start of `tokens`, and say how much that is.

        The last token is never kept, because its logits are wanted. Stale entries need no
        clearing: a query sees only the positions up to its own.
        """
        pairs = enumerate(zip(self._held, tokens[:-1], strict=False))
        shared = next((at for at, (old, new) in pairs if old != new), None)
        del self._held[max(len(tokens) - 1, 0) if shared is None else shared :]
        return len(self._held)

    def feed(self, tokens: Sequence[int]) -> np.ndarray:
        """Append one or more tokens, and return the logits for the one after them."""
        for start in range(0, len(tokens), self._chunk):
            part = tokens[start : start + self._chunk]
            length = next((n for n in _LENGTHS if len(part) <= n < self._chunk), self._chunk)
            # Padding repeats the last token in its own position, which changes no result.
            order = np.minimum(np.arange(length), len(part) - 1)
            ids, positions = np.array([part], np.int64)[:, order], order + len(self._held)
            (logits,) = self._program.run(ids, positions, method=METHOD)
            self._held += part
        return logits[0]
