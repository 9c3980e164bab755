"""A weight's way from the file to the device: blob, packing, residency."""
