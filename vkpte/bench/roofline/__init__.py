"""A device's ceilings for arithmetic and memory, and how near a run's kernels come to them."""
