"""Byte ranges, atomic files, and the encodings that every format builds on."""
