"""Decide which calls go to the GPU, cut a method into partitions, and compile each."""
