"""Rows from the files that users have, and the order in which they are drawn."""

from agentsdk.data.order import draw_order, shuffle_seed
from agentsdk.data.rows import Rows, load_rows

__all__ = ["Rows", "draw_order", "load_rows", "shuffle_seed"]
