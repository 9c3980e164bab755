"""How a checkpoint's weights fit the model. transformers fills the gaps with random numbers."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from serialization.errors import FileError
from vulkan_backend.compat.programs import attributes_restored
from vulkan_backend.compat.pytree import tree_leaves
from vulkan_backend.compat.quiet import quiet


class LoadedModel:
    """Raises FileError for weights of another shape, and for scales that nothing applies.

    Args:
        info: what `from_pretrained` gives with `output_loading_info`.
    """

    def __init__(self, origin: str, model: Any, info: Mapping[str, Any]) -> None:
        self._origin, self.model = origin, model
        self.missing: list[str] = sorted(info["missing_keys"])
        # Old checkpoints also hold buffers that the model now makes itself.
        made = ("num_batches_tracked", *(name for name, _ in model.base_model.named_buffers()))
        self.unused = sorted(key for key in info["unexpected_keys"] if not key.endswith(made))
        if wrong := info["mismatched_keys"]:
            name, stored, wanted = min(wrong)
            raise FileError(
                f"{origin}: config.json and the weights disagree in {len(wrong)} shapes: {name!r} "
                f"is {list(stored)} in the checkpoint, and {list(wanted)} by config.json"
            )
        weights = dict(model.named_parameters())
        for name in self.unused:
            layer, _, last = name.rpartition(".")
            if last.startswith(("weight_scale", "scale")) and f"{layer}.weight" in weights:
                raise FileError(
                    f"{origin}: its weights are quantised, with scales such as {name!r} that "
                    "transformers does not apply; export the unquantised model"
                )

    def notes(self) -> list[str]:
        if not self.unused:
            return []
        return [
            f"{self._origin}: a {type(self.model).__name__} leaves {len(self.unused)} of the "
            f"checkpoint's weights unused, as {self.unused[0]!r}"
        ]

    def refuse(self, missing: Sequence[str]) -> None:
        if missing:
            raise FileError(
                f"{self._origin}: the checkpoint lacks {len(missing)} weights that a "
                f"{type(self.model).__name__} needs, as {missing[0]!r}, so its answers would be "
                'random; use a trained checkpoint, or correct "architectures" in config.json'
            )

    def require_weights_for(self, inputs: Mapping[str, Any]) -> None:
        """Refuses the missing weights that this call reads. Some serve only for training."""
        state = self.model.state_dict(keep_vars=True)
        floats = [
            name for name in self.missing if name in state and state[name].is_floating_point()
        ]
        if not floats:
            return
        read = floats
        # If the model fails on these inputs, nothing shows that it can do without any weight.
        with contextlib.suppress(Exception), quiet(), torch.no_grad(), _Reads() as reads:
            with attributes_restored(self.model):
                self.model(**inputs)
            read = [name for name in floats if id(state[name]) in reads.ids]
        self.refuse(read)


class _Reads(TorchFunctionMode):
    """Records which parameters and buffers a tensor is computed from."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if any(map(torch.is_tensor, tree_leaves(result))):
            self.ids.update(map(id, filter(torch.is_tensor, tree_leaves((args, kwargs)))))
        return result
