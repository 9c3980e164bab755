"""Turn a Hugging Face name or folder, or a .pt2 file, into the arguments of `export()`."""

from vkpte.sources.loader import Source, load_source

__all__ = ["Source", "load_source"]
