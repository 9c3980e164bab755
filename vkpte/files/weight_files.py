"""The weights of a .pte or .ptd file: listing, checking and comparing them."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from serialization import ByteRange, IntegrityError, MissingDataError, pte
from serialization.debug_info import debug_keys
from serialization.dtypes import TensorLayout
from serialization.extras.metadata import METADATA_KEY
from serialization.model import Model
from serialization.named_data import PLAN_SUFFIX, promised_digest
from serialization.pte.ptd import is_ptd, read_ptd
from serialization.vk.graph import VK_SCALAR_TYPES, VkTensor


@dataclass(frozen=True)
class StoredWeight:
    key: str
    names: list[str]
    layout: TensorLayout | None
    size: int
    blob: ByteRange | None
    """None if no file that was given or found holds it."""

    @property
    def label(self) -> str:
        return repr(self.names[0] if self.names else self.key)

    @cached_property
    def digest(self) -> str:
        """The SHA256 of its bytes, read and checked. The key stands in only for missing ones."""
        if self.blob:
            return self.check(self.blob.sha256())
        if promised := promised_digest(self.key):
            return promised
        raise MissingDataError(
            f"no data for {self.label}; give the .ptd file that holds it as data"
        )

    def check(self, digest: str) -> str:
        """Raise if `digest`, of the bytes just read, is not what the key promises."""
        assert self.blob
        if promised_digest(self.key) not in (None, digest):
            raise IntegrityError(
                f"{self.blob.origin}: {self.label} does not match its SHA256; "
                "the file is damaged, so fetch or export it again"
            )
        return digest


@contextlib.contextmanager
def open_weights(
    path: Path, data: Sequence[Path] = (), *, complete: bool = False
) -> Iterator[list[StoredWeight]]:
    """The weights of either kind of file. With `complete`, they must be fit to copy."""
    if is_ptd(path):
        with contextlib.closing(ByteRange.open(path)) as file:
            ptd = read_ptd(file)
            yield [
                StoredWeight(key, [], ptd.layouts.get(key), blob.size, blob)
                for key, blob in ptd.named_data.items()
            ]
    else:
        with Model(path, data) as model:
            if complete:
                model.require_data()
                model.check_constants()
            yield weights_of(model)


def weights_of(model: Model) -> list[StoredWeight]:
    """All named data but vkpte's metadata, its debug information, stored objects and plans."""
    layouts: dict[str, TensorLayout] = {}
    for method in model.program.methods.values():
        for value in method.values:
            if isinstance(value, pte.PteTensor) and value.external:
                layouts.setdefault(value.name, value.layout)
    for source in model.graphs.values():
        for item in source.graph.values:
            if isinstance(item, VkTensor) and item.constant_id >= 0:
                axes = tuple(range(len(item.dims)))
                layout = TensorLayout(VK_SCALAR_TYPES[item.datatype], item.dims, axes)
                layouts.setdefault(source.graph.constants[item.constant_id].named_key, layout)
    others = {METADATA_KEY, *(info.key for info in model.metadata.objects.values())}
    others.update(debug_keys(model), (key for key in model.data if key.endswith(PLAN_SUFFIX)))
    weights = []
    held = model.data if model.has_unknown_needs else model.program.named_data
    for key in dict.fromkeys([*model.needed, *held]):
        if key in layouts or key not in others:
            blob = model.data.get(key)
            size = blob.size if blob else model.needed[key]
            weights.append(
                StoredWeight(key, model.metadata.weights.get(key, []), layouts.get(key), size, blob)
            )
    return weights


def compare(
    old: Sequence[StoredWeight], new: Sequence[StoredWeight]
) -> list[tuple[str, StoredWeight]]:
    """Each weight as "same", "changed" (new bytes under an old name), "added" or "removed"."""
    old_by_key = {weight.key: weight for weight in old}
    old_names = {name for weight in old for name in weight.names or [weight.key]}
    new_names = {name for weight in new for name in (*weight.names, weight.key)}
    rows = []
    for weight in new:
        if weight.key in old_by_key and old_by_key[weight.key].digest == weight.digest:
            rows.append(("same", weight))
        else:
            known = old_names.intersection(weight.names or [weight.key])
            rows.append(("changed" if known else "added", weight))
    return rows + [("removed", w) for w in old if new_names.isdisjoint((*w.names, w.key))]
