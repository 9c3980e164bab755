"""What quantisation decides from the whole model: each matrix's bits, and its calibrated codes."""
