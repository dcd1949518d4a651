"""Self-play in a gym-style environment: one model takes both sides of Nim."""

import re
from itertools import cycle

from agentsdk import Agent

RULES = "We take turns to take stones. Whoever takes the last stone wins. Reply with one digit."


class Nim:
    """`step` gives the next player's observation, the mover's reward, and whether it is over."""

    def reset(self, stones: int) -> str:
        self.stones = stones
        return self._observation()

    def step(self, action: str) -> tuple[str, float, bool]:
        move = re.search(r"\b[123]\b", action)
        if not move or int(move[0]) > self.stones:
            return "That is not a move.", -1.0, True
        self.stones -= int(move[0])
        return self._observation(), float(self.stones == 0), self.stones == 0

    def _observation(self) -> str:
        return f"Stones left: {self.stones}. Do you take 1, 2 or 3?"


class SelfPlay(Agent):
    """Each side is a role, so it has its own baseline: moving first is no merit of a move."""

    async def run(self, sampling_params, *, stones: int, **fields) -> None:
        game = Nim()
        observation = game.reset(stones)
        rules = [{"role": "system", "content": RULES}]
        first, second = self.chat("first", rules), self.chat("second", rules)
        for mover, other in cycle([(first, second), (second, first)]):
            mover.add("user", observation)
            observation, reward, over = game.step((await mover.reply(sampling_params)).text)
            self.log(legal=reward >= 0)
            if over:
                mover.reward(reward)
                other.reward(-reward)
                return
