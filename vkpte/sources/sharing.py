"""Copies of a model that share its tensors, to change without changing the model."""

import copy
from typing import Any

import torch
from torch import nn

from serialization.errors import ExportError, first_line


def shallow_twin(model: nn.Module) -> Any:
    """The same layers under the same names, which a wrapper would give a prefix."""
    twin = copy.copy(model)
    # A module keeps its layers and its hooks in dicts, which the two must not share.
    vars(twin).update({k: copy.copy(v) for k, v in vars(twin).items() if isinstance(v, dict)})
    return twin


def sharing_tensors(model: nn.Module) -> Any:
    """A copy of the modules and their configuration."""
    tensors = [*model.parameters(), *model.buffers()]
    tensors += [v for m in model.modules() for v in vars(m).values() if torch.is_tensor(v)]
    try:
        # deepcopy takes what is in its memo as already copied.
        return copy.deepcopy(model, {id(tensor): tensor for tensor in tensors})
    except (TypeError, RuntimeError, copy.Error) as error:
        raise ExportError(
            f"cannot copy the modules of the {type(model).__name__}: {first_line(error)}; "
            "remove the hook or attribute that holds this"
        ) from error
