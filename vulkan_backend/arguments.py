"""Checks of `export()`'s arguments. They come before tracing, which may take minutes."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from serialization.errors import InputError
from serialization.io.atomic import check_target
from vulkan_backend.calibration.samples import Calibration
from vulkan_backend.fx.user_operators import overloads
from vulkan_backend.options import Options


def decomposition_rules(given: Any) -> dict[Any, Any]:
    if not isinstance(given, Mapping | None) or not all(map(callable, (given or {}).values())):
        raise InputError("decompositions must be a dict of functions, by torch operator")
    pairs = (given or {}).items()
    return {op: rule for key, rule in pairs for op in overloads(key, "decompositions")}


def checked_calibration(given: Any, model: Any, options: Options) -> Calibration | None:
    if given is None:
        return None
    if not options.quantize:
        raise InputError("calibration improves quantised weights; give quantize or bits too")
    calibration = given if isinstance(given, Calibration) else Calibration(given)
    is_several = isinstance(model, Mapping) and calibration.model is None
    calibration.by_method(list(model) if is_several else ["forward"])
    return calibration


def destination(what: str, given: Any) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"{what} is a {type(given).__name__}; give a file path")
    path = Path(given)
    check_target(path)
    return path


def record_paths(given: Any, model: Any, others: list[Path | None]) -> dict[str, Path]:
    """By method. The Inspector takes a record of only one."""
    if given is None:
        return {}
    names = list(model) if isinstance(model, Mapping) else ["forward"]
    if not isinstance(given, Mapping):
        given = {names[0] if len(names) == 1 else "forward": given}
    if not given.keys() <= set(names):
        raise InputError(f"etrecord must be a dict of paths keyed by the method names {names}")
    paths = {name: destination("etrecord", each) for name, each in given.items()}
    every = [each.resolve() for each in (*others, *paths.values()) if each]
    if len(set(every)) < len(every):
        raise InputError("etrecord names a path that is in use; give each record its own file")
    return paths


def check_weights(path: Path, weights: Path | None, shard_bytes: Any) -> None:
    if weights is not None and weights.resolve() == path.resolve():
        raise InputError(f"weights and path are both {path}; give the weights their own file")
    if weights is not None and weights.suffix != ".ptd":
        raise InputError(f"weights is {weights}; its name must end in .ptd")
    if shard_bytes is not None and weights is None:
        raise InputError("shard_bytes needs weights=, the .ptd path that names the shards")
    if shard_bytes is not None and (type(shard_bytes) is not int or shard_bytes <= 0):
        raise InputError(f"shard_bytes is {shard_bytes!r}; give a positive number of bytes")
