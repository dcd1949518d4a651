"""How a policy's weights leave a back end, for an engine or an export."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar

from agentsdk.config.adapters import ADAPTER_WEIGHTS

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


@dataclass(frozen=True)
class LocalWeights:
    """`Weights` whose tensors are in this process."""

    tensors: Callable[[], NamedTensors]

    def stream(self) -> NamedTensors:
        return self.tensors()

    def send(self, consumer: Callable[[NamedTensors], T]) -> T:
        return consumer(self.tensors())


def adapter_weights(folder: str) -> Weights:
    from safetensors.torch import load_file

    return LocalWeights(lambda: iter(load_file(Path(folder, ADAPTER_WEIGHTS)).items()))
