"""The `data.*` keys."""

from typing import Any

from agentsdk.config.section import Section


class DataConfig(Section):
    train: Any
    """A file, a glob or a list of them; from Python also a list of dicts or a `datasets.Dataset`."""
    eval: Any = None
    """Rows to evaluate on before, during and after training, in the same forms."""
    shuffle: bool = False
    """Off keeps file order; on draws a new permutation for each pass over the rows."""
    seed: int | None = None
    """Seed of the shuffle. By default, `seed`."""
