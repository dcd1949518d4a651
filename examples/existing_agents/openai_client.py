"""A tool loop written on the `openai` client. Only the line that makes the client is agentsdk's."""

import json

from agentsdk import Agent

ADD = {
    "name": "add",
    "description": "Adds two numbers.",
    "parameters": {
        "type": "object",
        "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}},
        "required": ["a", "b"],
    },
}


class OpenAIClient(Agent):
    async def run(self, sampling_params, *, raw_prompt, **fields):
        client = self.openai("assistant")
        messages, tools = list(raw_prompt), [{"type": "function", "function": ADD}]
        for _ in range(4):
            response = await client.chat.completions.create(
                model="policy", messages=messages, tools=tools
            )
            message = response.choices[0].message
            if not message.tool_calls:
                break
            messages.append(message)
            for call in message.tool_calls:
                result = add(json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        return await self.grade(message.content or "")


def add(arguments):
    a, b = arguments.get("a"), arguments.get("b")
    return str(a + b) if isinstance(a, int) and isinstance(b, int) else "a and b must be integers"
