"""Has a language model write the text that it is then calibrated on."""

from collections.abc import Callable
from typing import Any

import torch
import transformers

from serialization import ExportError
from serialization.errors import first_line
from vkpte.files.calibration_data import WINDOWS
from vulkan_backend.compat.quiet import quiet

Progress = Callable[[int, int], None]


def own_text(model: Any, length: int, progress: Progress | None = None) -> torch.Tensor:
    """[windows, length] tokens, sampled as the model predicts them. They are the same each time.

    A text that is given suits the codes to its own subject, and this suits them to all the model's.
    """
    config = model.generation_config
    vocabulary = model.config.get_text_config().vocab_size
    # A random token leads each text to another subject.
    firsts = torch.randint(vocabulary, (WINDOWS, 1), generator=torch.Generator().manual_seed(0))
    if isinstance(config.bos_token_id, int) and 0 <= config.bos_token_id < vocabulary:
        firsts = torch.cat([torch.full_like(firsts, config.bos_token_id), firsts], 1)
    plain = transformers.GenerationConfig(
        max_length=length, do_sample=False, use_cache=True, eos_token_id=[], pad_token_id=0
    )
    model.generation_config = plain
    try:
        with quiet(), torch.no_grad():
            return model.generate(
                input_ids=firsts,
                attention_mask=torch.ones_like(firsts),
                logits_processor=[_Draw(length, progress)],
            )
    except MemoryError:
        raise
    except Exception as error:
        raise ExportError(
            f"the model cannot write its own calibration text: {first_line(error)}; give it one"
        ) from error
    finally:
        model.generation_config = config


class _Draw:
    """Draws each next token with a generator of its own, and leaves the search no other choice."""

    def __init__(self, length: int, progress: Progress | None) -> None:
        self._random, self._length = torch.Generator().manual_seed(0), length
        self._progress = progress

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        totals = scores.softmax(-1).cumsum(-1)
        marks = torch.rand(len(ids), 1, generator=self._random) * totals[:, -1:]
        drawn = torch.searchsorted(totals, marks).clamp_(max=scores.shape[1] - 1)
        if self._progress:
            self._progress(ids.shape[1] + 1, self._length)
        return torch.zeros_like(scores).scatter_(1, drawn, 1.0)
