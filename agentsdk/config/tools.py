"""The `tools.*` keys."""

from pydantic import Field

from agentsdk.config.section import Section


class ToolsConfig(Section):
    timeout: float = Field(60.0, gt=0)
    """Seconds a tool call. Past that, the policy is told that the tool gave no answer."""
    max_calls: int = Field(16, ge=1)
    """Calls a turn. Each further one gets an error for its result."""
    max_result_chars: int = Field(16_000, ge=1)
    """A longer result is cut, and says so."""
