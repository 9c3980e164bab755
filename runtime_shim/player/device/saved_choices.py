"""What `vkpte doctor` and `vkpte tune` have found out about a device's kernels, kept by driver."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from runtime_shim.limits import Limits
from runtime_shim.player.device.physical import PhysicalDevice
from runtime_shim.player.device.pipelines import cache_folder
from serialization.errors import FileError
from serialization.io.atomic import atomic_write, write_errors


@dataclass(frozen=True)
class Avoidance:
    variants: frozenset[str] = frozenset()
    """Matrix-product kernels."""
    features: frozenset[str] = frozenset()
    """Optional features, each of which some wrong kernel needs."""

    def __bool__(self) -> bool:
        return bool(self.variants or self.features)

    def __or__(self, other: "Avoidance") -> "Avoidance":
        return Avoidance(self.variants | other.variants, self.features | other.features)

    def __str__(self) -> str:
        kinds = ("variant", self.variants), ("feature", self.features)
        return ", ".join(f"the {kind} {name}" for kind, names in kinds for name in sorted(names))

    def as_lists(self) -> dict[str, list[str]]:
        return {"variants": sorted(self.variants), "features": sorted(self.features)}

    def applied_to(self, limits: Limits) -> Limits:
        return dataclasses.replace(
            limits, avoided=limits.avoided | self.variants, features=limits.features - self.features
        )


def avoidance_path(physical: PhysicalDevice) -> Path:
    return cache_folder() / f"avoided-{physical.cache_id}.json"


def read_avoidance(physical: PhysicalDevice) -> Avoidance:
    """A damaged file is an error, since ignoring it could bring back wrong answers."""
    path = avoidance_path(physical)
    try:
        content = json.loads(path.read_bytes())
        lists = content["variants"], content["features"]
        if all(isinstance(x, list) and all(isinstance(name, str) for name in x) for x in lists):
            return Avoidance(*map(frozenset, lists))
    except OSError:
        return Avoidance()
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    raise FileError(f"{path}: the list of kernels to avoid is damaged; run `vkpte doctor` again")


def write_avoidance(physical: PhysicalDevice, avoidance: Avoidance) -> None:
    """With nothing to avoid, there is no file."""
    path = avoidance_path(physical)
    with write_errors(path):
        if avoidance:
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path) as file:
                file.write(json.dumps(avoidance.as_lists(), indent=1).encode())
        elif path.exists():
            path.unlink()


def choices_path(physical: PhysicalDevice) -> Path:
    return cache_folder() / f"tuned-{physical.cache_id}.json"


def read_choices(physical: PhysicalDevice) -> dict[str, str]:
    """The fastest variant by matrix product. A missing or damaged file gives no choices."""
    try:
        choices = json.loads(choices_path(physical).read_bytes())
        return {problem: name for problem, name in choices.items() if isinstance(name, str)}
    except (OSError, ValueError, AttributeError):
        return {}


def add_choices(physical: PhysicalDevice, choices: Mapping[str, str]) -> None:
    path = choices_path(physical)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FileError(
            f"{path.parent}: cannot create: {error.strerror}; set VKPTE_CACHE"
        ) from None
    with atomic_write(path) as file:
        file.write(json.dumps(read_choices(physical) | dict(choices), indent=1).encode())


def trial_path(physical: PhysicalDevice) -> Path:
    """It exists once the driver's subgroups have been tried."""
    return cache_folder() / f"subgroups-tried-{physical.cache_id}"
