"""Integer weights: the block format, and the passes that make layers use it."""
