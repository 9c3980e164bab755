"""Exports transformers' encoder-decoders, so that the encoder runs once for a whole reply."""

from vkpte.seq2seq.exporter import export_seq2seq

__all__ = ["export_seq2seq"]
