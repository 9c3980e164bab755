"""Writes the older layout, with constants inside each delegate's blob: the memory baseline."""

import dataclasses
from typing import BinaryIO

from serialization.errors import UnsupportedError
from serialization.extras.metadata import METADATA_KEY
from serialization.io.byte_range import ByteRange
from serialization.model import DelegateGraph, Model
from serialization.pte import PteTensor
from serialization.pte.writer import rewrite_pte
from serialization.segments import ALIGNMENT, Entry, align
from serialization.vk.delegate_blob import write_delegate_head
from serialization.vk.graph import VkBytes


def write_inline(file: BinaryIO, model: Model) -> None:
    model.require_data()
    replaced: dict[int, Entry] = {}
    kept = [info.key for info in model.metadata.objects.values()]
    for method in model.program.methods.values():
        kept += [v.name for v in method.values if isinstance(v, PteTensor) and v.external]
        for delegate in method.delegates:
            if delegate.segment is None or delegate.blob not in model.graphs:
                raise UnsupportedError(
                    f"{model.origin}: only Vulkan delegates in segments can be rewritten"
                )
            replaced[delegate.segment] = _inline_blob(model, model.graphs[delegate.blob])
    entries = [Entry.of(key, model.data[key]) for key in kept]
    if METADATA_KEY in model.data:
        # Checking a seal would read the delegates' blobs, and so every weight, at load.
        metadata = dataclasses.replace(model.metadata, data_files=[], sealed=False)
        entries.append(Entry.of(METADATA_KEY, metadata.to_bytes()))
    rewrite_pte(file, model.program, entries, replaced)


def _inline_blob(model: Model, source: DelegateGraph) -> Entry:
    offsets: dict[ByteRange, int] = {}
    constants, size = [], 0
    for constant in source.graph.constants:
        if constant.named_key:
            blob = model.data[constant.named_key]
        else:
            blob = source.inline.slice(constant.offset, constant.length)
        if blob not in offsets:
            offsets[blob] = size
            size += align(blob.size)
        constants.append(VkBytes(offsets[blob], blob.size))
    head = write_delegate_head(dataclasses.replace(source.graph, constants=constants), size)

    def write(file: BinaryIO) -> None:
        file.write(head)
        for blob in offsets:
            blob.write_to(file)
            file.write(bytes(-blob.size % ALIGNMENT))

    return Entry("delegate", len(head) + size, write)
