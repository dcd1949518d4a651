"""The `trainer.*` keys."""

from typing import Literal

from pydantic import Field

from agentsdk.config.section import Section


class TrainerConfig(Section):
    backend: Literal["local", "fsdp", "megatron"] = "local"
    """`local` trains in this process; the others on Ray actors."""
    workers: int = Field(1, ge=1)
    """Ranks in all."""
    tensor_parallel: int = Field(1, ge=1)
    """Megatron: ranks that split each layer."""
    pipeline_parallel: int = Field(1, ge=1)
    """Megatron: ranks that split the layers between them."""
    device: str | None = None
    """The device type. By default the accelerator, if there is one."""
    dtype: Literal["float32", "bfloat16"] | None = None
    """Type of the arithmetic; trained weights stay float32. By default bfloat16 on accelerators."""
    pack_tokens: int = Field(4096, ge=1)
    """Distinct tokens a forward pass. A longer sample gets a pack of its own."""
    share_prefixes: bool = True
    """Run each distinct prefix once. Off runs every sample whole, for comparison."""
    activation_checkpointing: bool = False
    """Recompute each layer's activations in the backward pass, to save memory."""
    offload: bool = False
    """FSDP: keep weights and optimizer state in host memory."""
