"""Taking a stream of weights into the engine's own copy of the model."""

import torch
from torch import nn

from agentsdk.engines.base import Weights
from agentsdk.errors import RunError, did_you_mean


@torch.no_grad()
def copy_weights(targets: dict[str, nn.Parameter], weights: Weights) -> None:
    """Copy in place, so that an update needs the memory of one tensor."""
    missing = dict.fromkeys(targets)
    for name, tensor in weights.stream():
        if name not in targets:
            raise RunError(
                f"The update has an unknown weight {name!r}.{did_you_mean(name, targets)}"
            )
        if tensor.shape != targets[name].shape:
            shapes = f"{list(tensor.shape)}, not {list(targets[name].shape)}"
            raise RunError(f"The update gives {name!r} the shape {shapes}.")
        targets[name].copy_(tensor)
        missing.pop(name, None)
    if missing:
        raise RunError(f"The update lacks {len(missing)} weights, such as {next(iter(missing))!r}.")
