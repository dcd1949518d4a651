"""A tool loop that builds its own ids, as verl's agent loops do, for a Hermes-style template."""

import json
import re

from agentsdk import Agent, Tool


def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


class VerlLoop(Agent):
    async def run(self, sampling_params, *, raw_prompt, **fields):
        ids = self.encode(raw_prompt, tools=[Tool.from_function(add).schema])
        mask = [0] * len(ids)
        for turn in range(1, 9):
            output = await self.generate(ids, sampling_params)  # was: server_manager.generate
            ids += output.token_ids
            mask += [1] * len(output.token_ids)
            text = self.tokenizer.decode(output.token_ids, skip_special_tokens=True)
            calls = re.findall(r"<tool_call>(.*?)</tool_call>", text, re.DOTALL)
            if not calls or turn == 8:
                break
            results = self.encode_results([add(**json.loads(c)["arguments"]) for c in calls])
            ids += results
            mask += [0] * len(results)
        self.add_sample(ids, mask)  # was: return AgentLoopOutput(...)
        return await self.grade(text)

    def encode(self, messages, **switches):
        text = self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False, **switches
        )
        return self.tokenizer.encode(text, add_special_tokens=False)

    def encode_results(self, results):
        """What the template writes after an end token, the newline that follows it included."""
        messages = [{"role": "tool", "content": str(result)} for result in results]
        ids = self.encode([{"role": "system", "content": ""}, *messages])
        return ids[ids.index(self.tokenizer.eos_token_id) + 1 :]
