"""The host side of each shader: choosing a variant, splitting to the device's limits, dispatching.

Operators are written in terms of these few general kernels.
"""
