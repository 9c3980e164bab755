"""`Conversation`: a cache of its own, over a generator's weights."""

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from runtime_shim.generation.decoder import Decoder
from runtime_shim.generation.reply import Completion, Reply
from runtime_shim.generation.saved_cache import save_cache
from serialization.io.byte_range import StrPath

if TYPE_CHECKING:
    from runtime_shim.generation.generator import Generator


class Conversation:
    """Get one from `Generator.conversation()`.

    It keeps no messages. Give each call all of them, and only the new ones are computed.
    """

    def __init__(
        self,
        generator: "Generator",
        decoder: Decoder,
        lock: contextlib.AbstractContextManager[object],
    ) -> None:
        self.generator, self._decoder, self._lock = generator, decoder, lock

    def generate(self, prompt: Any, **options: Any) -> Completion:
        """As `Generator.generate`, with this conversation's cache."""
        return self.generator.generate(prompt, conversation=self, **options)

    def stream(self, prompt: Any, **options: Any) -> Reply:
        """As `Generator.stream`, with this conversation's cache."""
        return self.generator.stream(prompt, conversation=self, **options)

    def save(self, path: StrPath) -> None:
        """Write the cache to a file, for `Generator.conversation(path)`. It holds the text too."""
        with self._lock:
            save_cache(self._decoder, path)

    def close(self) -> None:
        """Free the cache. Closing twice is harmless."""
        with self._lock:
            self._decoder.close()

    def lend(self, prompt: Sequence[int]) -> Decoder:
        return self._decoder

    def take_back(self, decoder: Decoder) -> None:
        """Its replies all use the one cache."""

    def __enter__(self) -> "Conversation":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
