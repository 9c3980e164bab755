"""Checks a device's kernels against known answers, and measures them. It needs only numpy."""
