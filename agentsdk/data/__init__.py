"""Rows from the files that users have, and the order in which they are drawn."""

from agentsdk.data.messages import conversation, tool_schemas
from agentsdk.data.order import Order, draw_order, shuffle_seed
from agentsdk.data.rows import Rows, load_data, load_row, load_rows

__all__ = [
    "Order",
    "Rows",
    "conversation",
    "draw_order",
    "load_data",
    "load_row",
    "load_rows",
    "shuffle_seed",
    "tool_schemas",
]
