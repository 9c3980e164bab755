"""A static embedding model, which is one table and a mean, as sentence-transformers saves it."""

import posixpath
from typing import Any

from tokenizers import Tokenizer, processors
from torch import Tensor, nn

from serialization.errors import ExportError, FileError, first_line
from vkpte.sources.pretrained import Checkpoint
from vkpte.sources.tasks.finding import BATCH, FoundTask
from vkpte.sources.tasks.pooling import SentenceHead
from vkpte.sources.tasks.sentence_modules import read_static_modules, read_weights
from vkpte.tasks.record import EMBED_METHOD, EMBEDDING, TaskRecord
from vkpte.tasks.texts import TextSteps

_TOKENS = 8192


class StaticEmbedder(nn.Module):
    main_input_name = "input_ids"

    def __init__(self, table: Tensor, head: SentenceHead) -> None:
        super().__init__()
        self.embedding, self.sentence_head = nn.Embedding.from_pretrained(table.float()), head

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> dict[str, Tensor]:
        return {EMBEDDING: self.sentence_head(self.embedding(input_ids), attention_mask)}


def load_static(checkpoint: Checkpoint, folder: str) -> tuple[StaticEmbedder, FoundTask]:
    """`folder` holds the table and its tokenizer."""
    try:
        modules, table = read_static_modules(checkpoint), _table(read_weights(checkpoint, folder))
        tokenizer = _tokenizer(checkpoint, posixpath.join(folder, "tokenizer.json"))
        if tokenizer.get_vocab_size() > len(table):
            raise ExportError(f"its tokenizer has more tokens than its table's {len(table)} rows")
    except ExportError as error:
        raise FileError(f"{checkpoint}: cannot load the model: {error}") from error
    head = SentenceHead(modules.modes, modules.layers, 0, modules.width)
    model, cut = (
        StaticEmbedder(table, head).eval().requires_grad_(False),
        tokenizer.truncation or {},
    )
    steps = TextSteps(
        max_tokens=cut.get("max_length"),
        cut_side=cut.get("direction", "right"),
        pad_id=0,
        cuts=True,
        prompts=modules.text.prompts,
        default_prompt=modules.text.default_prompt,
    )
    # Such a model is given no special tokens.
    tokenizer.post_processor = processors.TemplateProcessing("$A")
    task = TaskRecord(
        EMBEDDING, output=EMBEDDING, activation="none", pooling=modules.steps, text=steps
    )
    found = FoundTask(task, tokenizer.to_str().encode(), {"input_ids", "attention_mask"}, BATCH)
    found.max_length, found.methods = (
        min(steps.max_tokens or _TOKENS, _TOKENS),
        {EMBED_METHOD: model},
    )
    return model, found


def _table(weights: dict[str, Tensor]) -> Tensor:
    """Model2Vec may share rows between tokens, and give each token a weight."""
    table = weights.get("embedding.weight", weights.get("embeddings"))
    if table is None or table.dim() != 2:
        raise ExportError("its weights hold no table of embeddings")
    if "mapping" in weights:
        table = table[weights["mapping"].long()]
    return table * weights["weights"][:, None] if "weights" in weights else table


def _tokenizer(checkpoint: Checkpoint, name: str) -> Any:
    if (path := checkpoint.files.get(name)) is None:
        raise ExportError(f"{name} is missing")
    try:
        return Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises no narrower type.
        raise ExportError(f"{name} cannot be read: {first_line(error)}") from None
