"""The default agent."""

from typing import Any

from agentsdk import Agent, register


@register("single_turn_agent")
class SingleTurnAgent(Agent):
    """Answers the prompt once, and is graded."""

    async def run(self, sampling_params: dict[str, Any], *, raw_prompt: Any, **fields: Any) -> Any:
        reply = await self.chat("assistant", raw_prompt).reply(sampling_params)
        return None if reply.finish_reason == "context" else await self.grade(reply)
