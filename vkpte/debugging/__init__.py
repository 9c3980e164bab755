"""Compare a file with its model, or one device with another. Only a model needs torch."""

from vkpte.debugging.comparing import compare
from vkpte.debugging.metrics import Error
from vkpte.debugging.overlap import Pair, group_overlapping, map_outputs
from vkpte.debugging.results import Comparison, Row

__all__ = ["Comparison", "Error", "Pair", "Row", "compare", "group_overlapping", "map_outputs"]
