"""Exports transformers' causal language models with a key-value cache that stays on the GPU."""

from vkpte.causal.exporter import export_causal

__all__ = ["export_causal"]
