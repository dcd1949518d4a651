"""A team written on the OpenAI Agents SDK: triage may hand the question off to a specialist."""

import agents
from pydantic import BaseModel

from agentsdk import Agent

agents.set_tracing_disabled(True)  # or it uploads every rollout to OpenAI


class Solution(BaseModel):
    answer: int


class OpenAIAgentsTeam(Agent):
    async def run(self, sampling_params, *, question, **fields):
        def model(role):
            return agents.OpenAIResponsesModel("policy", self.openai(role))

        specialist = agents.Agent(
            "specialist",
            instructions="You are good at sums.",
            output_type=Solution,
            model=model("specialist"),
        )
        triage = agents.Agent(
            "triage",
            instructions="Answer, or hand off.",
            handoffs=[specialist],
            model=model("triage"),
        )
        try:
            output = (await agents.Runner.run(triage, question, max_turns=4)).final_output
        except (agents.ModelBehaviorError, agents.MaxTurnsExceeded):
            return 0.0  # the policy's own mistake is scored, so that it learns from it
        return await self.grade(str(output.answer) if isinstance(output, Solution) else output)
