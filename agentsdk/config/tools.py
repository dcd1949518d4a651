"""The `tools.*` keys."""

from pydantic import Field

from agentsdk.config.section import Section


class ToolsConfig(Section):
    timeout: float = Field(60.0, gt=0)
    """Time limit in seconds per tool call. After that, the policy is told that the tool gave no
    answer."""
    max_calls: int = Field(16, ge=1)
    """Maximum number of tool calls per turn. Each further call gets an error as its result."""
    max_result_chars: int = Field(16_000, ge=1)
    """Maximum number of characters per tool result. A longer result is truncated, with a note that
    says so."""
