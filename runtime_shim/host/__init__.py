"""The interpreter of a .pte's instructions, and the operators that run on the CPU."""
