"""Writes a .pte that holds its own plans, for our ExecuTorch backend."""

import hashlib
from pathlib import Path

from runtime_shim.ahead_of_time.entries import Entries
from serialization.io.atomic import atomic_write
from serialization.named_data import PLAN_SUFFIX
from serialization.pte.writer import rewrite_pte
from serialization.segments import Entry
from serialization.vk.delegate_blob import BACKEND_ID, EMBEDDED_BACKEND_ID


def write_embedded(path: Path, entries: Entries, plan: bytes) -> None:
    """The model's .ptd files serve the new file as they are."""
    model = entries.model
    # The new seal would otherwise vouch for damaged bytes.
    model.check_constants()
    # A SHA256 key keeps the plan out of the seal, whose check would make Python read it.
    # The backend expects it first.
    named = [Entry.of(hashlib.sha256(plan).hexdigest() + PLAN_SUFFIX, plan)]
    own = model.program.named_data
    named += [Entry.of(key, blob) for key, blob in own.items() if not key.endswith(PLAN_SUFFIX)]
    # The backend frees a delegate's blob once it knows the digest, inline constants and all.
    named += [Entry.of(key, blob) for key, blob in entries.blobs.items() if key not in model.data]
    with atomic_write(path) as file:
        rewrite_pte(file, model.program, named, backends={BACKEND_ID: EMBEDDED_BACKEND_ID})
