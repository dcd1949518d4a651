"""The slow imports, done once for all ranks."""

from tests.accelerators.npu import test_ranks
from tests.trainers.backends.megatron import preload

__all__ = ["preload", "test_ranks"]
