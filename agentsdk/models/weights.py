"""How a policy's weights leave a back end, for an engine or an export."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Protocol, TypeVar

if TYPE_CHECKING:
    import torch

T = TypeVar("T")
NamedTensors = Iterator[tuple[str, "torch.Tensor"]]


class Weights(Protocol):
    """A policy's weights as whole tensors under their names in transformers, one at a time.

    Tied tensors come once. An adapter policy gives only its adapter, under the names that peft
    saves: `base_model.model.<layer>.lora_A.weight`.
    """

    def stream(self) -> NamedTensors:
        """Bring the tensors to this process."""

    def send(self, consumer: Callable[[NamedTensors], T]) -> T:
        """Run the picklable `consumer` where the tensors are: always the same process."""
