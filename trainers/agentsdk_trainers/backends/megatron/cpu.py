"""Lets Megatron-Core, which assumes CUDA, run on a CPU. Nothing loads this on an accelerator."""

import sys
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch


def adapt_megatron() -> None:
    """Give each loaded module of Megatron a `torch` in which "cuda" means the CPU.

    The stand-in reaches no other library: patching torch's own factories corrupts the rotary
    tables of transformers.
    """
    stand_in = _StandIn(
        cuda=SimpleNamespace(
            current_device=lambda: torch.device("cpu"),
            synchronize=lambda: None,
            is_available=lambda: False,
            is_current_stream_capturing=lambda: False,
        ),
        zeros=_on_cpu(torch.zeros),
        tensor=_on_cpu(torch.tensor),
    )
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.") and vars(module).get("torch") is torch:
            vars(module)["torch"] = stand_in
    # Methods cannot be replaced for one library alone. Without CUDA the first could only fail.
    torch.Tensor.cuda = lambda self: self  # type: ignore[method-assign, assignment, misc]
    torch.nn.Parameter.type = _parameter_type  # type: ignore[method-assign, assignment]
    warnings.filterwarnings("ignore", ".*CUDA_DEVICE_MAX_CONNECTIONS")


class _StandIn(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda *args, **kwargs: factory(*args, **kwargs | {"device": "cpu"})


def _parameter_type(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """The distributed optimizer accepts only names such as "torch.cuda.FloatTensor"."""
    result = torch.Tensor.type(self, *args, **kwargs)
    from_megatron = sys._getframe(1).f_globals["__name__"].startswith("megatron.")
    if from_megatron and isinstance(result, str):
        return result.replace("torch.", "torch.cuda.")
    return result
